# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""One sequence's constraints, as a grammar of `StructuredOutputManager`."""

from collections.abc import Callable, Collection, Mapping
from functools import cache

import numpy as np
import torch

from vllm.constraints.masks.mask_budget import MaskBudget
from vllm.constraints.masks.matcher import Follower
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

_zeros = cache(bytes)


class ExactGrammar(StructuredOutputGrammar):
    """Allows a token if all of `matchers` do. Their keys are the caller's own.

    It runs in the core's step, so it never raises. After a failure it masks nothing,
    and rejects the token that is sampled.

    `stop_ids` are allowed where `eos_ids` are, or would be after their text. They lift
    the mask. Without any, only EOS follows an EOS. `count_steps` gives the engine's
    number of steps.
    """

    def __init__(
        self,
        matchers: Mapping[int, Follower],
        budget: MaskBudget,
        count_steps: Callable[[], int],
        eos_ids: list[int],
        stop_ids: Collection[int] = (),
    ) -> None:
        self.matchers, self.budget = matchers, budget
        self._count_steps = count_steps
        self._eos_id, self._stop_ids = eos_ids[0], stop_ids
        self._other_stop_ids = [i for i in stop_ids if i not in eos_ids]
        self._num_accepted = 0
        self._has_stopped = False
        self._bitmask: torch.Tensor | None = None
        self._row_size, self._rows = 0, memoryview(b"")
        """The bytes of `_bitmask`: calls to torch and NumPy would slow each mask."""
        self.failure: BaseException | None = None
        self.failed_key = 0
        """The key of the matcher that has raised `failure`."""
        self.rejected: list[int] = []
        """The last tokens that were not accepted, up to the one that is not allowed."""

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        count = self._accept_prefix(tokens)
        if count == len(tokens) or self._has_stopped:
            return True
        self.rollback(count)
        self.rejected = tokens[: count + 1]
        return False

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        count = self._accept_prefix(tokens)
        self.rollback(count)
        return tokens[:count]

    def rollback(self, num_tokens: int) -> None:
        self._num_accepted -= num_tokens
        self._has_stopped &= not num_tokens
        for key, matcher in self.matchers.items():
            try:
                matcher.rollback(num_tokens)
            except BaseException as e:
                self._fail(key, e)

    def reset(self) -> None:
        self.rollback(self._num_accepted)

    def is_terminated(self) -> bool:
        return self._has_stopped

    def fill_bitmask(self, bitmask: torch.Tensor, batch_index: int) -> None:
        self.budget.add_token(self._count_steps())
        if bitmask is not self._bitmask:
            self._bitmask, self._rows = bitmask, bitmask.numpy().data.cast("B")
            self._row_size = 4 * bitmask.shape[1]
        size = self._row_size
        bits = self._allowed(size)
        # An empty row is no failure yet: it may follow a draft that is not accepted.
        if bits is None or bits == _zeros(size):
            bits = b"\xff" * size
        self._rows[batch_index * size : (batch_index + 1) * size] = bits

    def first_to_reject(self, token_id: int) -> int | None:
        """That matcher's key, or None if all have accepted the token."""
        moved: list[Follower] = []
        for key, matcher in self.matchers.items():
            try:
                if matcher.try_accept(token_id):
                    moved.append(matcher)
                    continue
                for earlier in moved:
                    earlier.rollback(1)
            except BaseException as e:
                self._fail(key, e)
            return key
        return None

    def _allowed(self, size: int) -> bytes | bytearray | None:
        """That many bytes of the next mask, or None after a failure."""
        bits = None
        for key, matcher in self.matchers.items():
            if self.failure:
                return None
            try:
                own = matcher.next_token_bitmask()[:size].ljust(size, b"\0")
            except BaseException as e:
                self._fail(key, e)
                return None
            bits = own if bits is None else _both(bits, own)
        if bits is None or not self._other_stop_ids:
            return bits
        may_end = bits[self._eos_id >> 3] >> (self._eos_id & 7) & 1
        changed = bytearray(bits)
        for i in self._other_stop_ids:
            bit = 1 << (i & 7)
            may_stop = may_end or (bits[i >> 3] & bit and self.validate_tokens([i]))
            changed[i >> 3] = changed[i >> 3] & ~bit | (bit if may_stop else 0)
        return changed

    def _accept_prefix(self, tokens: list[int]) -> int:
        """How many of the tokens were accepted, up to the first that is not allowed."""
        for count, token_id in enumerate(tokens):
            is_stop = token_id in self._stop_ids
            if self.failure or self._has_stopped:
                return count
            if not (self._stops_with(token_id) if is_stop else self._takes(token_id)):
                return count
            self._num_accepted += 1
            self._has_stopped = is_stop
        return len(tokens)

    def _takes(self, token_id: int) -> bool:
        return self.first_to_reject(token_id) is None

    def _stops_with(self, token_id: int) -> bool:
        """Whether the output may end with this token. If so, it is accepted."""
        if self._takes(self._eos_id):
            return True
        if not self._takes(token_id):
            return False
        may_end = self._takes(self._eos_id)
        self._num_accepted += 1
        self.rollback(1)  # The EOS, or else the token.
        return may_end

    def _fail(self, key: int, cause: BaseException) -> None:
        if isinstance(cause, KeyboardInterrupt):
            raise cause
        if self.failure is None:  # A panic in Rust is no `Exception`.
            self.failed_key, self.failure = key, cause


def _both(first: bytes, second: bytes) -> bytes:
    return (np.frombuffer(first, np.uint8) & np.frombuffer(second, np.uint8)).tobytes()
