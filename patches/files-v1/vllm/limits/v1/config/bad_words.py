# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The tokens of bad words after a space, and the samplers' room for them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from vllm import envs

if TYPE_CHECKING:
    from vllm.tokenizers import TokenizerLike


def room_for_bad_words() -> int:
    """The token sequences that a sampler holds for a request: two for each word."""
    return 2 * envs.VLLM_MAX_NUM_BAD_WORDS


def room_for_bad_word_tokens() -> int:
    """The tokens that a sampler holds for all of a request's bad words.

    After a space, a word may take more tokens than alone.
    """
    return 3 * envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS


def missing_spaced_forms(
    words: Sequence[str], banned: Sequence[list[int]], tokenizer: "TokenizerLike"
) -> list[list[int]]:
    """The tokens of each word after a space, unless `banned` rules them out already.

    They do not count against the request's limits, and never exceed the room.
    """
    forms = (
        tokenizer.encode(text=f" {word.lstrip()}", add_special_tokens=False)
        for word in words
    )
    room = room_for_bad_word_tokens() - sum(map(len, banned))
    missing: list[list[int]] = []
    for form in sorted(forms, key=len):
        is_banned = any(form[-len(known) :] == known for known in (*banned, *missing))
        if not is_banned and 0 < len(form) <= room:
            missing.append(form)
            room -= len(form)
    return missing
