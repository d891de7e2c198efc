# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Applies `vocab_limit` to the V0 engine's configuration, sampler and requests."""

from contextlib import suppress
from typing import Any

import torch
from transformers import GenerationConfig

from vllm.logger import init_logger
from vllm.vocab_limit import eos_ids, find_request_conflict, select_masked_ids

logger = init_logger(__name__)


def configured_eos_ids(config: Any) -> set[int]:
    configured = [getattr(config.hf_config, "eos_token_id", None)]
    with suppress(OSError, ValueError):
        generation = GenerationConfig.from_pretrained(
            config.model, revision=config.revision
        )
        configured.append(generation.eos_token_id)
    return eos_ids(*configured)


def apply_vocab_limit(config: Any, tokenizer: Any) -> None:
    config.masked_token_ids = select_masked_ids(
        config.vocab_limit,
        config.get_vocab_size(),
        tokenizer,
        configured_eos_ids(config),
        logger,
    )


def mask_logits(logits: torch.Tensor, metadata: Any) -> None:
    """In place, and not in the rows that give prompt logprobs."""
    if (ids := metadata.masked_token_ids) is None:
        return
    sampled = metadata.categorized_sample_indices.values()
    if sum(map(len, sampled)) == len(logits):
        logits.index_fill_(-1, ids, -torch.inf)
    else:
        logits[torch.cat(list(sampled)).long()[:, None], ids] = -torch.inf


def verify_logit_bias(config: Any, logit_bias: dict[str, float]) -> None:
    bias = {int(token_id): value for token_id, value in logit_bias.items()}
    masked = set(config.masked_token_ids)
    if conflict := find_request_conflict(config.vocab_limit, masked, None, bias):
        raise ValueError(conflict[1])
