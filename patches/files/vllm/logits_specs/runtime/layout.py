# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Finds sequences' rows in a step's logits, and their tokens, without waiting."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch


def to_device(values: object, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A tensor of the values, whose copy the host does not wait for."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def as_int64(number: int) -> int:
    """The signed number with the same lowest 64 bits."""
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)


@dataclass(frozen=True)
class Layout:
    """One step's sequences, each at a *place*, with its rows next to each other."""

    token_ids: torch.Tensor
    """`[slots, tokens]`: each sequence's prompt and output, without drafts."""
    slots: torch.Tensor
    """For each row, its sequence's index in `token_ids`."""
    positions: torch.Tensor
    """For each row, the index of the last token before it."""
    last_ids: torch.Tensor
    """For each row, that token."""
    drafts: torch.Tensor
    """For each row, how many of the tokens before it are drafts."""
    max_rows: Sequence[int]
    """For each place, at least its number of rows. Only the device knows exactly."""
    max_lengths: Sequence[int]
    """For each place, at least its number of tokens, with drafts."""

    @classmethod
    def of_lists(cls, sequences: Sequence[list[int]], device: torch.device) -> "Layout":
        """The layout of logits that have one row for each of these.

        The empty ones share slot 0, as there may be one for each token of a prompt.
        """
        lengths = [len(ids) for ids in sequences]
        positions = np.array(lengths) - 1
        slots = np.cumsum(positions >= 0) * (positions >= 0)
        table = np.full((slots.max() + 1, max(1, *lengths)), -1)
        for slot, ids in zip(slots, sequences, strict=True):
            table[slot, : len(ids)] = ids
        arrays = table, slots, positions, table[slots, positions], 0 * slots
        a, b, c, d, e = (to_device(each, torch.int64, device) for each in arrays)
        return cls(a, b, c, d, e, [1] * len(sequences), lengths)

    @property
    def has_drafts(self) -> bool:
        return len(self.slots) > len(self.max_rows)

    @cached_property
    def places(self) -> torch.Tensor:
        """For each row, its sequence's place."""
        return (self.drafts == 0).cumsum(0) - 1


class Rows:
    """The rows of the sequences at some places, which must be in order.

    A sequence with fewer rows than its `max_rows` has its last one several times.
    """

    def __init__(self, layout: Layout, places: Sequence[int]) -> None:
        self._layout = layout
        self.device = layout.slots.device
        self.max_length = max(1, *(layout.max_lengths[place] for place in places))
        counts = [layout.max_rows[p] if layout.has_drafts else 1 for p in places]
        self._most_drafts = max(counts) - 1
        self.places: list[int] = np.repeat(places, counts).tolist()
        """For each of these rows, its sequence's place."""
        self.index: slice | torch.Tensor
        """Where they are in the logits."""
        if layout.has_drafts:
            offsets = [offset for count in counts for offset in range(count)]
            wanted, offset = to_device([self.places, offsets], torch.int64, self.device)
            first = torch.searchsorted(layout.places, wanted)
            end = torch.searchsorted(layout.places, wanted, right=True)
            self.index = torch.minimum(first + offset, end - 1)
        elif places[-1] - places[0] < len(places):
            self.index = slice(places[0], places[-1] + 1)
        else:
            self.index = to_device(places, torch.int64, self.device)

    @cached_property
    def lengths(self) -> torch.Tensor:
        return self._layout.positions[self.index, None].long() + 1

    @cached_property
    def drafts(self) -> torch.Tensor:
        return self._layout.drafts[self.index, None]

    def last_tokens(self, count: int) -> torch.Tensor:
        """As `Batch.last_tokens`."""
        layout = self._layout
        width = layout.token_ids.shape[1]
        back = torch.arange(count, 0, -1, device=self.device)
        at = self.lengths - back
        is_missing = at < 0
        at.clamp_(0, width - 1).add_(layout.slots[self.index, None].long() * width)
        tokens = layout.token_ids.take(at).long().masked_fill_(is_missing, -1)
        if drafted := min(self._most_drafts, count):
            assert isinstance(self.index, torch.Tensor)
            back, kept = back[-drafted:], tokens[:, -drafted:]
            ids = layout.last_ids[(self.index[:, None] + 1 - back).clamp_(min=0)]
            kept.copy_(torch.where(back <= self.drafts, ids.long(), kept))
        return tokens
