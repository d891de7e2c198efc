# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Applies `vocab_limit` to the engine's configuration and to requests."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from vllm.logger import init_logger
from vllm.vocab.limit import default_vocab_limit, parse_vocab_limit, select_masked_ids
from vllm.vocab.token_sets import is_placeholder
from vllm.vocab.v1.config.padding_mask import (
    configured_eos_ids,
    load_tokenizer,
    mask_ids,
    refuse_masked_ids,
    unmaskable_feature,
)

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.sampling_params import SamplingParams
    from vllm.tokenizers import TokenizerLike

__all__ = [
    "apply_vocab_limit",
    "checkpoint_rows",
    "default_vocab_limit",
    "extra_ids",
    "masked_except",
    "masks_by_tokenizer",
    "needs_tokenizer",
    "parse_vocab_limit",
    "set_limit_ids",
    "try_get_tokenizer",
    "verify_request",
]

logger = init_logger(__name__)


def needs_tokenizer(config: "ModelConfig") -> bool:
    """Whether to load a tokenizer. A mask needs one even with `skip_tokenizer_init`."""
    if not config.skip_tokenizer_init:
        return True
    is_default = config.vocab_limit in ("auto", "tokenizer")
    return is_default and config.runner_type == "generate"


def try_get_tokenizer(config: "ModelConfig") -> "TokenizerLike | None":
    """The tokenizer, or None. Reporting a broken one is left to those who need it."""
    if not needs_tokenizer(config) or (tokenizer := load_tokenizer(config)) is None:
        return None
    try:
        return None if is_placeholder(tokenizer) else tokenizer
    except Exception as e:
        logger.debug("Cannot list the tokens of %s: %r", config.tokenizer, e)
        return None


def extra_ids(config: "ModelConfig") -> range:
    """The ids of rows that the model has only for adapters. They are always masked."""
    size = config.get_vocab_size()
    return range(size - getattr(config.hf_text_config, "extra_vocab_rows", 0), size)


def checkpoint_rows(config: "ModelConfig") -> int:
    """How many of the model's rows come from its checkpoint."""
    return extra_ids(config).start


def apply_vocab_limit(vllm_config: "VllmConfig") -> None:
    """Add the ids that `vocab_limit` masks to `masked_token_ids`, once."""
    config = vllm_config.model_config
    if config is None or config.vocab_limit_ids is not None:
        return
    config.vocab_limit_ids = set()
    if (
        (ids := _select_ids(vllm_config))
        or config.masked_token_ids
        or extra_ids(config)
    ):
        set_limit_ids(config, ids)


def set_limit_ids(config: "ModelConfig", ids: Collection[int]) -> None:
    """As `mask_ids`, and with the rows that the model has only for adapters."""
    if config.runner_type == "generate":
        ids = {*ids, *extra_ids(config)}
    mask_ids(config, ids)


def masks_by_tokenizer(vllm_config: "VllmConfig") -> bool:
    """Whether a tokenizer decides the mask, so that another one would change it."""
    config = vllm_config.model_config
    return (
        config.vocab_limit in ("auto", "tokenizer")
        and config.runner_type == "generate"
        and not unmaskable_feature(vllm_config)
    )


def _select_ids(vllm_config: "VllmConfig") -> list[int]:
    config = vllm_config.model_config
    limit = config.vocab_limit
    if config.runner_type != "generate":
        return []
    if feature := unmaskable_feature(vllm_config):
        if extra_ids(config):
            raise ValueError(f"lora_extra_vocab_size is not supported with {feature}.")
        if limit == "off":
            return []
        if limit != "auto":
            raise ValueError(
                f"vocab_limit={limit} is not supported with {feature}. "
                "Set vocab_limit to 'off'."
            )
        logger.info("vocab_limit=auto masks nothing with %s.", feature)
        return []
    return select_masked_ids(
        limit,
        checkpoint_rows(config),
        try_get_tokenizer(config) if limit in ("auto", "tokenizer") else None,
        configured_eos_ids(config),
        logger,
    )


def masked_except(config: "ModelConfig", own: Collection[int] | None) -> set[int]:
    """The ids that a request never samples: the masked ones, less its `own`."""
    return set(config.masked_token_ids or ()).difference(own or ())


def verify_request(
    params: "SamplingParams", config: "ModelConfig", own: Collection[int] | None = None
) -> None:
    """Raise `VLLMValidationError` if the request asks for an id that is masked."""
    # `SamplingParams.verify` is also given stand-ins for a ModelConfig.
    if masked := getattr(config, "vocab_limit_ids", None):
        refuse_masked_ids(params, config, masked.difference(own) if own else masked)
