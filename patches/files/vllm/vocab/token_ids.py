# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Whether a tokenizer has a token for an id. Its length does not tell."""

from collections.abc import Callable, Sequence
from typing import Protocol

_LISTED = "_vllm_listed_ids"

ConvertIds = Callable[[list[int]], Sequence[str | None]]
"""A tokenizer's `convert_ids_to_tokens`."""


class Tokenizer(Protocol):
    """What transformers' tokenizers and vLLM's own have in common."""

    @property
    def all_special_ids(self) -> list[int]: ...

    def __len__(self) -> int: ...

    def get_vocab(self) -> dict[str, int]: ...

    def convert_ids_to_tokens(self, ids: list[int], /) -> Sequence[str | None]: ...


def has_token(
    tokenizer: Tokenizer, token_id: int, convert: ConvertIds | None = None
) -> bool:
    """Whether the id stands for a token.

    A `convert_ids_to_tokens` that calls this passes the method beneath it as `convert`.
    """
    if token_id in listed_ids(tokenizer):
        return True
    # `get_vocab()` omits ids for some tokenizers (Mistral, the first Qwen).
    try:
        (token,) = (convert or tokenizer.convert_ids_to_tokens)([token_id])
    except Exception:  # Each backend has its own way to refuse an id.
        return False
    stand_ins = (getattr(tokenizer, "unk_token", None), "<|unk|>")
    return token_id >= 0 and bool(token) and token not in stand_ins


def listed_ids(tokenizer: Tokenizer) -> frozenset[int]:
    """The ids in `get_vocab()`. That is slow, so they are kept on the tokenizer."""
    if (ids := getattr(tokenizer, _LISTED, None)) is None:
        try:
            vocab = tokenizer.get_vocab()
            ids = frozenset(vocab.values())
            # ChatGLM spells every unknown id as "", so that entry follows a gap.
            # Whisper's "" is a token like any other.
            if (empty := vocab.get("")) and empty - 1 not in ids:
                ids -= {empty}
            ids |= {*getattr(tokenizer, "all_special_ids", ())} - {None}
        except (AttributeError, NotImplementedError):  # A minimal custom tokenizer.
            ids = frozenset(range(len(tokenizer)))
        setattr(tokenizer, _LISTED, ids)
    return ids
