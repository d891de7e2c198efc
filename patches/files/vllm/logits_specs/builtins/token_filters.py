# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`allow_tokens` and `ban_tokens`."""

from collections.abc import Sequence

import numpy as np

from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.masks.bitmask import TokenMask, pack_bitmask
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


BUILTINS = {
    "allow_tokens": Builtin(AllowTokens, "token_list"),
    "ban_tokens": Builtin(BanTokens, "token_list"),
}
