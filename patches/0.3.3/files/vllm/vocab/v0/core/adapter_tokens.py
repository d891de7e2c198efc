# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Gives an adapter's requests the tokens that the adapter's own tokenizer adds."""

from functools import lru_cache
from typing import TYPE_CHECKING

import torch

from vllm.logger import init_logger
from vllm.vocab.adapter_shapes import (
    check_adapter_shapes,
    read_adapter_shapes,
    read_changed_ids,
)
from vllm.vocab.limit import log_unmasked
from vllm.vocab.tensors import VocabRowsError
from vllm.vocab.token_ids import has_token
from vllm.vocab.v0.config.apply_limit import mask_logits

if TYPE_CHECKING:
    from vllm.config import LoRAConfig, ModelConfig
    from vllm.lora.request import LoRARequest
    from vllm.model_executor.sampling_metadata import SamplingMetadata
    from vllm.transformers_utils.tokenizer import TokenizerGroup

logger = init_logger(__name__)


def adapter_token_ids(
    config: "ModelConfig",
    lora_config: "LoRAConfig",
    tokenizers: "TokenizerGroup",
    adapter: "LoRARequest",
) -> list[int]:
    """The ids that `vocab_limit` masks for others, and that the adapter uses.

    Raises `VocabRowsError` if the adapter does not fit the model's rows.
    """
    rows = config.get_vocab_size() + lora_config.lora_extra_vocab_size
    try:
        _check_shapes(adapter.lora_int_id, adapter.lora_local_path, rows)
    except VocabRowsError as e:
        raise VocabRowsError(
            f"Cannot serve the adapter {adapter.lora_name!r}. {e}"
        ) from None
    tokenizer = tokenizers.get_lora_tokenizer(adapter)
    masked = config.masked_token_ids
    if isinstance(config.vocab_limit, int):
        return []
    if tokenizer is not tokenizers.tokenizer:
        return [i for i in masked if has_token(tokenizer, i)]
    if masked and config.vocab_padding.may_have_grown:
        folder = adapter.lora_local_path
        return sorted(_changed_ids(adapter.lora_int_id, folder, frozenset(masked)))
    return []


def mask_all_but_own(logits: torch.Tensor, metadata: "SamplingMetadata") -> None:
    """`mask_logits`, except for the ids of each request's own adapter."""
    if metadata.masked_token_ids is None:
        return
    assert metadata.seq_groups is not None  # This rank samples.
    if not any(params.adapter_token_ids for _, params in metadata.seq_groups):
        mask_logits(logits, metadata)
        return
    kept, end = [], 0
    for group, (seq_ids, params) in enumerate(metadata.seq_groups):
        end += len(seq_ids)
        if group < metadata.num_prompts and params.prompt_logprobs is not None:
            assert metadata.prompt_lens is not None
            end += metadata.prompt_lens[group] - 1
        if ids := params.adapter_token_ids:
            rows = logits[end - len(seq_ids) : end]
            kept.append((rows, ids, rows[:, ids]))
    mask_logits(logits, metadata)
    for rows, ids, scores in kept:
        rows[:, ids] = scores


@lru_cache(64)
def _changed_ids(lora_id: int, folder: str, masked: frozenset[int]) -> frozenset[int]:
    """The masked ids whose rows an adapter without a tokenizer changes."""
    if changed := read_changed_ids(folder, masked):
        source = f"the adapter in {folder}"
        log_unmasked(logger, source, changed, "save the tokenizer in its folder")
    return changed


@lru_cache(1024)
def _check_shapes(lora_id: int, folder: str, rows: int) -> None:
    """Raise `VocabRowsError` if the adapter does not fit. A success is cached."""
    check_adapter_shapes(read_adapter_shapes(folder), rows, 0, adapts_head=True)
