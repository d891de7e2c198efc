# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Takes the V0 engine's vocabulary size from the checkpoint."""

from functools import partial
from typing import Any

import torch
from huggingface_hub import list_repo_files

from vllm.checkpoint_shapes import read_vocab_shapes
from vllm.engine.vocab_limit import configured_eos_ids
from vllm.logger import init_logger
from vllm.token_ids import has_token
from vllm.vocab_rows import (
    Padding,
    RowPolicy,
    choose_vocab_size,
    describe_mismatch,
    sizes_itself,
    vocab_tensor_rows,
)

logger = init_logger(__name__)


def fit_vocab_size(config: Any, tokenizer: Any) -> None:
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
        config.hf_config.vocab_size = chosen
        if message := describe_mismatch(size, chosen, tokenizer):
            logger.warning("%s: %s", config.model, message)


def set_row_policy(model: torch.nn.Module, config: Any) -> None:
    """Tell the embedding layers which other row counts they may load."""
    padding = getattr(config, "vocab_padding", Padding())
    policy = RowPolicy(
        config.get_vocab_size(), padding, frozenset(config.masked_token_ids)
    )
    for name, layer in model.named_modules():
        if hasattr(layer, "row_policy"):
            layer.row_policy, layer.prefix = policy, name


def verify_prompt_ids(engine: Any, ids: list[int]) -> None:
    """An id without a row would crash the embedding's kernel."""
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
