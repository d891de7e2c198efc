# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What the model runners' samplers can hold, checked before a request is queued."""

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from vllm.compat import max_stop_token_ids
from vllm.exceptions import VLLMValidationError
from vllm.limits.v1.config.bad_words import room_for_bad_word_tokens
from vllm.limits.v1.config.sampler_room import (
    MAX_NUM_ALLOWED_TOKEN_IDS,
    MAX_NUM_LOGIT_BIAS_TOKENS,
    MAX_NUM_STOP_TOKEN_IDS,
)

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.sampling_params import SamplingParams


# Scores are float32. Scaled or shifted further, they become infinite, and then NaN.
_MAX_SCORE = 1e30
_MAX_INT32 = 2**31 - 1


def fit_to_sampler(params: "SamplingParams", model_config: "ModelConfig") -> None:
    """Refuse what the sampler cannot serve, and cap values that mean "no limit".

    `params` is the request's own copy, with EOS ids and bad words resolved.
    """
    # The sampler adds the prompt's length to it.
    if params.max_tokens and params.max_tokens > _MAX_INT32 // 2:
        params.max_tokens = model_config.max_model_len
        params.min_tokens = min(params.min_tokens, params.max_tokens)
    if params.top_k > _MAX_INT32:
        params.top_k = model_config.get_vocab_size()
    _check_sizes(params)
    _check_ranges(params)
    _check_some_token_is_left(params, model_config)


def check_bad_words(params: "SamplingParams") -> None:
    """Refuse half of a surrogate pair, which JSON can carry and tokenizers cannot."""
    try:
        "".join(params.bad_words or ()).encode()
    except UnicodeEncodeError:
        raise VLLMValidationError(
            "bad_words must be valid Unicode.", parameter="bad_words"
        ) from None


def _check_sizes(params: "SamplingParams") -> None:
    with_eos = " together with the model's EOS ids"
    _check_size(
        "allowed_token_ids",
        params.allowed_token_ids,
        MAX_NUM_ALLOWED_TOKEN_IDS,
        remedy="The allow_tokens logits processor takes any number.",
    )
    _check_size(
        "logit_bias",
        params.logit_bias,
        MAX_NUM_LOGIT_BIAS_TOKENS,
        remedy="To ban ids, the ban_tokens logits processor takes any number.",
    )
    _check_size(
        "bad_words",
        [token_id for word in params.bad_words_token_ids or () for token_id in word],
        room_for_bad_word_tokens(),
        " as token ids",
    )
    if (most := max_stop_token_ids()) is not None:
        _check_size("stop_token_ids", params.stop_token_ids, most, with_eos)
    if params.min_tokens:
        _check_size(
            "stop_token_ids",
            params.all_stop_token_ids,
            MAX_NUM_STOP_TOKEN_IDS,
            with_eos,
            remedy="Send fewer, or drop min_tokens.",
        )


def _check_size(
    name: str,
    values: Collection[int] | None,
    most: int,
    counted: str = "",
    remedy: str = "Send fewer.",
) -> None:
    if values and len(values) > most:
        raise VLLMValidationError(
            f"{name} has {len(values)} entries{counted}; the limit is {most}. {remedy}",
            parameter=name,
        )


def _check_ranges(params: "SamplingParams") -> None:
    if params.seed is not None and not -(2**63) <= params.seed <= 2**63 - params.n:
        raise VLLMValidationError(
            "seed must be between -2**63 and 2**63 - n, as the n sequences use "
            "consecutive seeds.",
            parameter="seed",
        )
    if not 1 / _MAX_SCORE <= params.repetition_penalty <= _MAX_SCORE:
        raise VLLMValidationError(
            f"repetition_penalty must be between {1 / _MAX_SCORE:g} "
            f"and {_MAX_SCORE:g}.",
            parameter="repetition_penalty",
        )
    if params.logit_bias and any(map(math.isnan, params.logit_bias.values())):
        raise VLLMValidationError("logit_bias must not be NaN.", parameter="logit_bias")


def _check_some_token_is_left(
    params: "SamplingParams", model_config: "ModelConfig"
) -> None:
    """Refuse options that mask every id, as the sampler would answer with id 0."""
    words = params.bad_words_token_ids or []
    bias = params.logit_bias or {}
    # A grammar lifts that ban where it leaves nothing else. So may a processor.
    may_end = params.structured_outputs or getattr(params, "logits_processors", None)
    bans_stops = params.min_tokens and not may_end
    bans: dict[str, Collection[int]] = {
        "min_tokens": params.all_stop_token_ids if bans_stops else (),
        "logit_bias": [i for i, value in bias.items() if value <= -_MAX_SCORE],
        "bad_words": [word[0] for word in words if len(word) == 1],
    }
    if not (params.allowed_token_ids or words or any(bans.values())):
        return  # The request itself bans nothing.
    masked = set(model_config.masked_token_ids or ())
    masked.difference_update(params._adapter_token_ids or ())
    bans = {"vocab_limit and masked_token_ids": masked, **bans}
    allowed = params.allowed_token_ids or range(model_config.get_vocab_size())
    if not params.allowed_token_ids and (
        len(allowed) > sum(map(len, bans.values())) + len(words)
    ):
        return

    left = set(allowed)
    causes = ["allowed_token_ids"] if params.allowed_token_ids else []
    for option, ids in bans.items():
        if not left.isdisjoint(ids):
            left.difference_update(ids)
            causes.append(option)
    if left and _has_dead_end(left, words, params.max_tokens or 0):
        left = set()
        causes.append("bad_words")
    if not left:
        raise VLLMValidationError(
            "These options together leave no token to sample: "
            f"{', '.join(dict.fromkeys(causes))}. Relax one of them."
        )


def _has_dead_end(ids: set[int], words: Sequence[list[int]], max_tokens: int) -> bool:
    """Whether some run of `ids` can only go on by completing one of the words."""
    if len(ids) > len(words):
        return False
    for *start, _ in words:
        if 0 < len(start) < max_tokens and ids.issuperset(start):
            completing = {last for *head, last in words if start[-len(head) :] == head}
            if ids <= completing:
                return True
    return False
