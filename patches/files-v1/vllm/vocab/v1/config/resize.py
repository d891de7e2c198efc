# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Changes the vocabulary size that a model is built with."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from vllm.vocab.tensors import (
    Shapes,
    require_settable_size,
    sizes_itself,
    vocab_tensor_rows,
)

if TYPE_CHECKING:
    from vllm.config import LoadConfig, ModelConfig, VllmConfig


def models_to_load(
    vllm_config: "VllmConfig",
) -> Iterator[tuple["ModelConfig", "LoadConfig"]]:
    """The configs of the target model, and of the draft model if there is one."""
    if vllm_config.model_config is None:
        return
    yield vllm_config.model_config, vllm_config.load_config
    spec = vllm_config.speculative_config
    if spec is not None and spec.draft_model_config is not None:
        yield spec.draft_model_config, spec.draft_load_config or vllm_config.load_config


def is_sized_by_vocab_size(config: "ModelConfig") -> bool:
    """Whether the config's `vocab_size` alone says how many rows the model has."""
    size, text_config = config.get_vocab_size(), config.hf_text_config
    if not size or size != getattr(text_config, "vocab_size", None):
        return False
    return not sizes_itself(text_config)


def rows_to_follow(config: "ModelConfig", shapes: Shapes) -> dict[str, int]:
    """The rows of the embedding and the head, by name. Empty if they decide nothing."""
    size = config.get_vocab_size()
    if getattr(config.hf_text_config, "draft_vocab_size", None) not in (None, size):
        return {}  # The head is smaller by design.
    return vocab_tensor_rows(shapes, size)


def set_vocab_size(config: "ModelConfig", size: int) -> None:
    """Have the model built with this size. Raises `VocabRowsError` if it cannot be."""
    text_config, old = config.hf_text_config, config.get_vocab_size()
    if (getattr(text_config, "pad_token_id", None) or 0) >= size:
        text_config.pad_token_id = None  # nn.Embedding asserts that it has a row.
    if size == old:
        return
    require_settable_size(text_config, size)
    # Wrappers (multimodal, EAGLE) repeat the size.
    inner = getattr(config.hf_config, "model", None)
    for hf_config in (text_config, config.hf_config, inner):
        if hf_config is not None and getattr(hf_config, "vocab_size", None) == old:
            with suppress(AttributeError):  # A read-only property.
                hf_config.vocab_size = size
    config.model_arch_config = config.get_model_arch_config()
    config._verify_masked_token_ids()
