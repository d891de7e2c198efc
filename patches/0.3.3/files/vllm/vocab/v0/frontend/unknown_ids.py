# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Spells an id without a token as empty text, whatever the kind of tokenizer."""

from transformers import PreTrainedTokenizerBase

from vllm.vocab.token_ids import has_token


def to_tokens(
    tokenizer: PreTrainedTokenizerBase,
    ids: list[int],
    skip_special_tokens: bool = False,
) -> list[str]:
    """`convert_ids_to_tokens`, with "" for an id that has no token."""
    if tokenizer.is_fast or all(has_token(tokenizer, i) for i in ids):
        tokens = tokenizer.convert_ids_to_tokens(ids, skip_special_tokens)
        return [token or "" for token in tokens]
    return [
        token
        for i in ids
        for token in (
            to_tokens(tokenizer, [i], skip_special_tokens)
            if has_token(tokenizer, i)
            else [""]
        )
    ]
