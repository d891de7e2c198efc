# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The room that the engine's options give to adapters' own rows."""

from typing import TYPE_CHECKING, cast

import torch

from vllm.compat import (
    PADS_EMBEDDING_FACTOR,
    adapts_head_by_default,
    enable_embedding_modules,
)
from vllm.vocab.own_rows.needs import Offer
from vllm.vocab.own_rows.saved import SavedTable, Table, table_of
from vllm.vocab.rows import Padding
from vllm.vocab.tensors import is_vocab_tensor, sizes_itself
from vllm.vocab.v1.config.apply_limit import checkpoint_rows, extra_ids
from vllm.vocab.v1.config.resize import set_vocab_size

if TYPE_CHECKING:
    from vllm.config import LoRAConfig, VllmConfig

_USUAL_NAMES: dict[Table, str] = {"embedding": "embed_tokens", "head": "lm_head"}


def make_adapter_room(vllm_config: "VllmConfig") -> None:
    """Have the model built with `lora_extra_vocab_size` more rows, once.

    A draft model gets them too, as it reads the adapters' tokens. Raises `ValueError`
    if the model cannot grow.
    """
    lora, target = vllm_config.lora_config, vllm_config.model_config
    if lora is None or target is None:
        return
    if lora.lora_extra_vocab_size or lora.max_lora_whole_embeddings:
        enable_embedding_modules(lora)
    if not (extra := lora.lora_extra_vocab_size):
        return
    rows = checkpoint_rows(target)
    draft = getattr(vllm_config.speculative_config, "draft_model_config", None)
    for config in filter(None, (target, draft)):
        text_config = config.hf_text_config
        if extra_ids(config) or config.get_vocab_size() != rows:
            continue
        if sizes_itself(text_config) or getattr(text_config, "vocab_size", 0) != rows:
            raise ValueError(
                f"lora_extra_vocab_size is not supported for {config.model}, which "
                "sizes its embedding by rules of its own. Merge the adapter instead."
            )
        set_vocab_size(config, rows + extra)
        text_config.extra_vocab_rows = extra


def is_vocab_module(name: str) -> bool:
    """Whether a module's name is that of the embedding or the head."""
    return is_vocab_tensor(f"{name}.weight")


def lacking_options(lora: "LoRAConfig") -> dict[Table, str]:
    """The tables that adapters may not change, each with the option that allows it."""
    if lora.target_modules is None:
        flag = "--enable-lora-embedding-modules"
        return {} if adapts_head_by_default(lora) else dict.fromkeys(_USUAL_NAMES, flag)
    named = {table_of(name) for name in lora.target_modules if is_vocab_module(name)}
    return {
        table: f"{name} in --lora-target-modules"
        for table, name in _USUAL_NAMES.items()
        if table not in named
    }


def served_tables(
    tables: dict[Table, SavedTable], lora: "LoRAConfig"
) -> dict[Table, SavedTable]:
    """The tables, less those whose LoRA the operator's `target_modules` leave out."""
    left_out = () if lora.target_modules is None else lacking_options(lora)
    return {t: s for t, s in tables.items() if not (s.factor and t in left_out)}


def find_offer(vllm_config: "VllmConfig", lora: "LoRAConfig") -> Offer:
    """What this engine can serve."""
    config = vllm_config.model_config
    rows = checkpoint_rows(config)
    return Offer(
        rows=rows,
        used=min((config.vocab_padding or Padding()).start or rows, rows),
        row_bytes=config.get_hidden_size() * cast(torch.dtype, config.dtype).itemsize,
        is_tied=getattr(config.hf_text_config, "tie_word_embeddings", False),
        max_loras=lora.max_loras,
        extra_rows=lora.lora_extra_vocab_size,
        whole_slots=min(lora.max_lora_whole_embeddings, lora.max_loras),
        lacks=lacking_options(lora),
        pads_embedding_factor=PADS_EMBEDDING_FACTOR,
    )
