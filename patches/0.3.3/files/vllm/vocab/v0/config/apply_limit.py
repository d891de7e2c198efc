# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Applies `vocab_limit` to the V0 engine's configuration, sampler and requests."""

from contextlib import suppress
from typing import TYPE_CHECKING

import torch
from transformers import GenerationConfig

from vllm.logger import init_logger
from vllm.vocab.limit import default_vocab_limit, parse_vocab_limit, select_masked_ids
from vllm.vocab.padding import find_request_conflict, merge_eos_ids
from vllm.vocab.token_ids import Tokenizer

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.model_executor.sampling_metadata import SamplingMetadata

__all__ = [
    "apply_vocab_limit",
    "configured_eos_ids",
    "default_vocab_limit",
    "mask_logits",
    "parse_vocab_limit",
    "verify_logit_bias",
]

logger = init_logger(__name__)


def configured_eos_ids(config: "ModelConfig") -> set[int]:
    """Every id that config.json or generation_config.json names as EOS."""
    configured = [getattr(config.hf_config, "eos_token_id", None)]
    with suppress(OSError, ValueError):
        generation = GenerationConfig.from_pretrained(
            config.model, revision=config.revision
        )
        configured.append(generation.eos_token_id)
    return merge_eos_ids(*configured)


def apply_vocab_limit(config: "ModelConfig", tokenizer: Tokenizer) -> None:
    """Set `config.masked_token_ids` to the ids that `vocab_limit` masks."""
    config.masked_token_ids = select_masked_ids(
        config.vocab_limit,
        config.get_vocab_size(),
        tokenizer,
        configured_eos_ids(config),
        logger,
    )


def mask_logits(logits: torch.Tensor, metadata: "SamplingMetadata") -> None:
    """Mask the ids in place, except in the rows that give prompt logprobs."""
    if (ids := metadata.masked_token_ids) is None:
        return
    assert metadata.categorized_sample_indices is not None  # This rank samples.
    sampled = metadata.categorized_sample_indices.values()
    if sum(map(len, sampled)) == len(logits):
        logits.index_fill_(-1, ids, -torch.inf)
    else:
        logits[torch.cat(list(sampled)).long()[:, None], ids] = -torch.inf


def verify_logit_bias(config: "ModelConfig", logit_bias: dict[str, float]) -> None:
    """Raise `ValueError` if the request's bias raises an id that is masked."""
    bias = {int(token_id): value for token_id, value in logit_bias.items()}
    masked = set(config.masked_token_ids)
    if conflict := find_request_conflict(config.vocab_limit, masked, None, bias):
        raise ValueError(conflict[1])
