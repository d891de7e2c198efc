# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Takes the V0 engine's vocabulary size from the checkpoint."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from huggingface_hub import list_repo_files

from vllm.logger import init_logger
from vllm.vocab.rows import Padding, RowPolicy, choose_vocab_size, describe_mismatch
from vllm.vocab.shapes import read_vocab_shapes
from vllm.vocab.tensors import require_settable_size, sizes_itself, vocab_tensor_rows
from vllm.vocab.token_ids import Tokenizer, has_token
from vllm.vocab.v0.config.apply_limit import configured_eos_ids

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.engine.llm_engine import LLMEngine

__all__ = [
    "Padding",
    "RowPolicy",
    "fit_vocab_size",
    "set_row_policy",
    "verify_prompt_ids",
]

logger = init_logger(__name__)


def fit_vocab_size(config: "ModelConfig", tokenizer: Tokenizer) -> None:
    """Set `vocab_size` to the checkpoint's rows. Raises if tokens would have none."""
    config.vocab_padding = padding = Padding.find(
        tokenizer, config.vocab_limit, configured_eos_ids(config)
    )
    if sizes_itself(config.hf_config):
        return
    try:
        shapes = read_vocab_shapes(
            config.model,
            config.load_format,
            partial(list_repo_files, config.model, revision=config.revision),
            revision=config.revision,
            cache_dir=config.download_dir,
            token=None,
        )
    except Exception as e:  # The loader reports a checkpoint that is unreadable.
        logger.debug("Cannot read the tensor shapes of %s: %r", config.model, e)
        return
    size = config.get_vocab_size()
    if rows := vocab_tensor_rows(shapes, size):
        chosen = choose_vocab_size(size, rows, tokenizer, padding)
        if chosen != size:
            require_settable_size(config.hf_config, chosen)
            config.hf_config.vocab_size = chosen
        if message := describe_mismatch(size, chosen, tokenizer):
            logger.warning("%s: %s", config.model, message)


def set_row_policy(model: torch.nn.Module, config: "ModelConfig") -> None:
    """Tell the embedding layers which other row counts they may load."""
    # Here, since the model loader imports this module.
    from vllm.model_executor.layers.vocab_parallel_embedding import (
        VocabParallelEmbedding,
    )

    policy = RowPolicy(
        config.get_vocab_size(),
        config.vocab_padding,
        frozenset(config.masked_token_ids),
    )
    for name, layer in model.named_modules():
        if isinstance(layer, VocabParallelEmbedding):
            layer.row_policy, layer.prefix = policy, name


def verify_prompt_ids(engine: "LLMEngine", ids: list[int]) -> None:
    """Raise `ValueError` for an id without a row, which would crash the kernel."""
    rows = engine.model_config.get_vocab_size()
    rows += engine.lora_config.lora_extra_vocab_size if engine.lora_config else 0
    for i in (min(ids), max(ids)):
        if not 0 <= i < rows:
            tokenizer = engine.get_tokenizer()
            known = has_token(tokenizer, i)
            token = f" {tokenizer.convert_ids_to_tokens(i)!r}" if known else ""
            raise ValueError(
                f"Token id {i} is out of vocabulary: the model has {rows} rows, and "
                f"none for the token{token}. Remove it from the prompt."
            )
