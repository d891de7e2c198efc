# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The built-in processors that work on token ids."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from .spec import LogitsSpecError
from .vocabulary import Vocabulary


class BanTokens:
    def __init__(self, vocabulary: Vocabulary, /, ids: list[int]) -> None:
        if not isinstance(ids, list) or not all(type(i) is int for i in ids):
            raise LogitsSpecError("ids must be a list of integers")
        if len(ids) > vocabulary.size:
            raise LogitsSpecError(
                f"ids is longer than the vocabulary ({vocabulary.size}). Remove repeats"
            )
        if outside := [i for i in ids if not 0 <= i < vocabulary.size]:
            raise LogitsSpecError(
                f"ids must be in [0, {vocabulary.size}), got {outside[:8]}"
            )
        self._banned = self._select(ids, vocabulary.size)
        if bool(self._banned.index_fill(0, _tensor(vocabulary.masked_ids), True).all()):
            raise LogitsSpecError(
                "ids leave no token to sample (ids that vocab_limit masks do not count)"
            )

    def _select(self, ids: list[int], size: int) -> torch.Tensor:
        nothing = torch.zeros(size, dtype=torch.bool, device="cpu")
        return nothing.index_fill_(0, _tensor(ids), True)

    def __call__(self, output_ids: Sequence[int], logits: torch.Tensor) -> torch.Tensor:
        self._banned = self._banned.to(logits.device)
        return ban(logits, self._banned)


class AllowTokens(BanTokens):
    def _select(self, ids: list[int], size: int) -> torch.Tensor:
        return ~super()._select(ids, size)


class NoRepeatNgram:
    """No `size` tokens in a row occur twice among the last `window` output tokens."""

    def __init__(
        self, vocabulary: Vocabulary, /, size: int, window: int | None = None
    ) -> None:
        if type(size) is not int or size < 1:
            raise LogitsSpecError(f"size must be a positive integer, got {size!r:.40}")
        if window is not None and (type(window) is not int or window < size):
            raise LogitsSpecError(
                f"window must be an integer of at least size, got {window!r:.40}"
            )
        self._size, self._window = size, window
        # For each (size - 1)-gram, where it started and what followed, oldest first.
        self._followers: dict[tuple[int, ...], deque[tuple[int, int]]] = {}
        self._indexed = 0

    def __call__(self, output_ids: Sequence[int], logits: torch.Tensor) -> torch.Tensor:
        count, size = len(output_ids), self._size
        if count < size:
            return logits
        for start in range(self._indexed, count - size + 1):
            *prefix, follower = output_ids[start : start + size]
            self._followers.setdefault(tuple(prefix), deque()).append((start, follower))
        self._indexed = count - size + 1

        seen = self._followers.get(tuple(output_ids[self._indexed :]), deque())
        while seen and self._window and seen[0][0] < count - self._window:
            seen.popleft()
        if seen:
            logits[[follower for _, follower in seen]] = -torch.inf
        return logits


def ban(logits: torch.Tensor, banned: torch.Tensor) -> torch.Tensor:
    """Apply a mask in place. Some models' logits are wider than their vocabulary."""
    width = min(len(logits), len(banned))
    logits[:width].masked_fill_(banned[:width].to(logits.device), -torch.inf)
    logits[width:] = -torch.inf
    return logits


def _tensor(ids: Any) -> torch.Tensor:
    return torch.tensor(list(ids), dtype=torch.int64, device="cpu")
