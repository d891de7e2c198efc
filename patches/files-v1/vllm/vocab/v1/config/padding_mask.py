# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps the sampler, and requests, from the ids of padding rows."""

import copy
from collections.abc import Collection
from typing import TYPE_CHECKING

from vllm.exceptions import VLLMValidationError
from vllm.logger import init_logger
from vllm.vocab.padding import (
    find_request_conflict,
    looks_like_padding,
    merge_eos_ids,
    merge_masks,
)

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.sampling_params import SamplingParams
    from vllm.tokenizers import TokenizerLike

__all__ = [
    "configured_eos_ids",
    "load_tokenizer",
    "looks_like_padding",
    "mask_ids",
    "refuse_masked_ids",
    "unmaskable_feature",
]

logger = init_logger(__name__)


def load_tokenizer(config: "ModelConfig") -> "TokenizerLike | None":
    """The tokenizer, even with `skip_tokenizer_init`. None if it cannot be loaded."""
    from vllm.tokenizers import cached_tokenizer_from_config

    with_tokenizer = copy.copy(config)
    with_tokenizer.skip_tokenizer_init = False
    try:
        tokenizer: TokenizerLike | None = cached_tokenizer_from_config(with_tokenizer)
    except Exception as e:  # Those who need it report that.
        logger.debug("Cannot load the tokenizer %s: %r", config.tokenizer, e)
        return None
    return tokenizer


def configured_eos_ids(model_config: "ModelConfig") -> set[int]:
    """Every id that a config or an override names as EOS."""
    return merge_eos_ids(
        getattr(model_config.hf_config, "eos_token_id", None),
        getattr(model_config.hf_text_config, "eos_token_id", None),
        model_config.try_get_generation_config().get("eos_token_id"),
        model_config.override_generation_config.get("eos_token_id"),
    )


def unmaskable_feature(vllm_config: "VllmConfig") -> str | None:
    """The name of a setting under which a mask would have no effect, or None."""
    if vllm_config.model_config.is_diffusion:
        return "diffusion models"  # Their sampler gets hidden states, not logits.
    method = getattr(vllm_config.speculative_config, "rejection_sample_method", None)
    if method in ("synthetic", "fly"):
        return f"rejection_sample_method={method!r}"  # Accepts drafts regardless.
    return None


def mask_ids(config: "ModelConfig", ids: Collection[int]) -> None:
    """Mask these ids instead of those that `vocab_limit` has masked so far.

    The user's own `masked_token_ids` stay. Raises `ValueError` if no id is left.
    """
    given = set(config.masked_token_ids or ()) - (config.vocab_limit_ids or set())
    masked = merge_masks(config.vocab_limit, config.get_vocab_size(), given, ids)
    config.masked_token_ids, config.vocab_limit_ids = masked or None, set(ids) - given


def refuse_masked_ids(
    params: "SamplingParams", config: "ModelConfig", masked: Collection[int]
) -> None:
    """Raise `VLLMValidationError` if the request asks for ids that are masked."""
    if conflict := find_request_conflict(
        config.vocab_limit, masked, params.allowed_token_ids, params.logit_bias
    ):
        parameter, message = conflict
        raise VLLMValidationError(message, parameter=parameter)
