# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Applies `vocab_limit` to the engine's configuration and to requests."""

from typing import TYPE_CHECKING

from vllm.exceptions import VLLMValidationError
from vllm.logger import init_logger
from vllm.vocab.limit import find_request_conflict, merge_eos_ids, select_masked_ids

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.sampling_params import SamplingParams
    from vllm.tokenizers import TokenizerLike

logger = init_logger(__name__)


def try_get_tokenizer(model_config: "ModelConfig") -> "TokenizerLike | None":
    """The tokenizer, or None. Reporting a broken one is left to those who need it."""
    from vllm.tokenizers import cached_tokenizer_from_config

    try:
        tokenizer = cached_tokenizer_from_config(model_config)
        # Given no tokenizer files, transformers makes one of special tokens only.
        if tokenizer is not None and len(tokenizer.get_vocab()) > len(
            tokenizer.all_special_ids
        ):
            return tokenizer
    except Exception as e:
        logger.warning_once("Cannot tell padding ids from tokens: %s", repr(e))
    return None


def configured_eos_ids(model_config: "ModelConfig") -> set[int]:
    """Every id that a config or an override names as EOS."""
    return merge_eos_ids(
        getattr(model_config.hf_config, "eos_token_id", None),
        getattr(model_config.hf_text_config, "eos_token_id", None),
        model_config.try_get_generation_config().get("eos_token_id"),
        model_config.override_generation_config.get("eos_token_id"),
    )


def apply_vocab_limit(vllm_config: "VllmConfig") -> None:
    """Add the ids that `vocab_limit` masks to `masked_token_ids`, once."""
    config = vllm_config.model_config
    if config is None or config.vocab_limit_ids is not None:
        return
    config.vocab_limit_ids = set()
    limit = config.vocab_limit
    if limit == "off" or config.runner_type != "generate":
        return

    if feature := _unmaskable_feature(vllm_config):
        if limit != "auto":
            raise ValueError(
                f"vocab_limit={limit} is not supported with {feature}. "
                "Set vocab_limit to 'off'."
            )
        logger.info("vocab_limit=auto masks nothing with %s.", feature)
        return

    masked = select_masked_ids(
        limit,
        config.get_vocab_size(),
        None if isinstance(limit, int) else try_get_tokenizer(config),
        configured_eos_ids(config),
        logger,
    )
    if masked:
        config.vocab_limit_ids = set(masked)
        config.masked_token_ids = sorted({*masked, *(config.masked_token_ids or ())})
        if len(config.masked_token_ids) >= config.get_vocab_size():
            raise ValueError(
                f"vocab_limit={limit} and masked_token_ids together leave no token "
                "to sample. Relax one of them."
            )


def _unmaskable_feature(vllm_config: "VllmConfig") -> str | None:
    """The name of a setting under which a mask would have no effect, or None."""
    if vllm_config.model_config.is_diffusion:
        return "diffusion models"  # Their sampler gets hidden states, not logits.
    method = getattr(vllm_config.speculative_config, "rejection_sample_method", None)
    if method in ("synthetic", "fly"):
        return f"rejection_sample_method={method!r}"  # Accepts drafts regardless.
    return None


def verify_request(params: "SamplingParams", model_config: "ModelConfig") -> None:
    """Raise `VLLMValidationError` if the request asks for an id that is masked."""
    # `SamplingParams.verify` is also given stand-ins for a ModelConfig.
    if (masked := getattr(model_config, "vocab_limit_ids", None)) and (
        conflict := find_request_conflict(
            model_config.vocab_limit,
            masked,
            params.allowed_token_ids,
            params.logit_bias,
        )
    ):
        parameter, message = conflict
        raise VLLMValidationError(message, parameter=parameter)
