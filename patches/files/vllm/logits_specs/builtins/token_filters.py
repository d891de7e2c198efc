# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The built-in processors that work on token ids."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.masks.bitmask import TokenMask, bitmask_without, pack_bitmask
from vllm.constraints.vocabulary import Vocabulary

from . import Builtin

NO_TOKEN_LEFT = "ids leave no token to sample (ids that vocab_limit masks do not count)"


class _TokenList(TokenMask):
    """The same mask at every step. Raises `LogitsSpecError` for a wrong list."""

    _allows_listed: bool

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
        allowed = np.full(vocabulary.size, not self._allows_listed)
        allowed[ids] = self._allows_listed
        self._bits = pack_bitmask(allowed)
        allowed[list(vocabulary.masked_ids)] = False
        if not allowed.any():
            raise LogitsSpecError(NO_TOKEN_LEFT)

    def next_token_bitmask(self, output_ids: Sequence[int]) -> bytes:
        return self._bits


class BanTokens(_TokenList):
    """These ids are never sampled."""

    _allows_listed = False


class AllowTokens(_TokenList):
    """Only these ids are sampled."""

    _allows_listed = True


class NoRepeatNgram(TokenMask):
    """No `size` tokens in a row occur twice among the last `window` output tokens."""

    padding_byte = b"\xff"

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

    def next_token_bitmask(self, output_ids: Sequence[int]) -> bytes:
        count, size = len(output_ids), self._size
        if count < size:
            return b""
        for start in range(self._indexed, count - size + 1):
            *prefix, follower = output_ids[start : start + size]
            self._followers.setdefault(tuple(prefix), deque()).append((start, follower))
        self._indexed = count - size + 1

        seen = self._followers.get(tuple(output_ids[self._indexed :]), deque())
        while seen and self._window and seen[0][0] < count - self._window:
            seen.popleft()
        return bitmask_without({follower for _, follower in seen})


BUILTINS = {
    "allow_tokens": Builtin(AllowTokens, "token_list"),
    "ban_tokens": Builtin(BanTokens, "token_list"),
    "no_repeat_ngram": Builtin(NoRepeatNgram),
}
