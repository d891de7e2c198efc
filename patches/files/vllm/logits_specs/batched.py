# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The form of a processor that runs once for all its sequences, on the device.

```python
class NoStutter(BatchedProcessor):
    def __init__(self, penalty):
        self.penalty = penalty

    @classmethod
    def process(cls, logits, batch):
        last = batch.last_tokens(1).clamp(0, logits.shape[1] - 1)
        return logits.scatter_add_(1, last, -batch.column("penalty"))
```
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from .runtime.layout import Rows, as_int64, to_device


class BatchedProcessor(ABC):
    """An instance holds one sequence's arguments, and no state.

    A row may stand for a draft that is then rejected, so all that is known of a
    sequence's tokens comes from the `Batch`.
    """

    @classmethod
    @abstractmethod
    def process(cls, logits: torch.Tensor, batch: "Batch") -> torch.Tensor:
        """The float32 `[rows, vocabulary]` logits, changed in place or new.

        It must treat each row by itself, and should read no tensor's values.
        """


class Member(NamedTuple):
    """One sequence's part in a batch."""

    processor: BatchedProcessor
    prompt_length: int
    stream: int
    """Decides its random numbers."""


class Batch:
    """The rows of one call of `process`. Nothing here waits for the device.

    A sequence has a row for its next token, and one more for each draft. Tensors are on
    the logits' device, and have the rows as their first dimension.
    """

    def __init__(self, members: Sequence[Member], rows: Rows) -> None:
        self.processors: list[Any] = [member.processor for member in members]
        """Each row's instance."""
        self.max_length = rows.max_length
        """No row has more tokens than this."""
        self.device = rows.device
        self._members, self._rows = members, rows
        self._draws = 0

    @property
    def lengths(self) -> torch.Tensor:
        """`[rows, 1]`: how many tokens came before, with the prompt's."""
        return self._rows.lengths

    @cached_property
    def output_lengths(self) -> torch.Tensor:
        """`[rows, 1]`: how many of those were generated."""
        prompts = [[member.prompt_length] for member in self._members]
        return (self.lengths - self.to_device(prompts, torch.int64)).clamp_(min=0)

    def last_tokens(self, count: int) -> torch.Tensor:
        """`[rows, count]`: the latest ids, oldest first. -1 stands where none is."""
        return self._rows.last_tokens(count)

    def column(self, name: str, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """`[rows, 1]`: this attribute of each row's instance, which is a number."""
        return self.to_device([[getattr(p, name)] for p in self.processors], dtype)

    def to_device(self, values: object, dtype: torch.dtype) -> torch.Tensor:
        """A tensor of a list's or an array's values."""
        return to_device(values, dtype, self.device)

    def random(self) -> torch.Tensor:
        """`[rows, 1]`: a number in [0, 1) that follows from the sequence's seed.

        Each token of a sequence gets another, and so does each call.
        """
        self._draws += 1
        streams = self.to_device([[m.stream] for m in self._members], torch.int64)
        counter = self.output_lengths + (self._draws << 32)
        bits = _scramble(streams + counter * as_int64(0x9E3779B97F4A7C15))
        return _shift_right(bits, 40) / (1 << 24)


def _scramble(bits: torch.Tensor) -> torch.Tensor:
    """SplitMix64's output function. Products wrap around."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits = (bits ^ _shift_right(bits, shift)) * as_int64(factor)
    return bits ^ _shift_right(bits, 31)


def _shift_right(bits: torch.Tensor, count: int) -> torch.Tensor:
    """As if the numbers had no sign."""
    return (bits >> count) & ((1 << 64 - count) - 1)
