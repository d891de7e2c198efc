# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Notices tensors that a checkpoint lacks, which would stay uninitialized."""

import re

from torch import nn

from vllm.config import ModelConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.weight_tying import _get_untied_lm_head

logger = init_logger(__name__)

_ALWAYS_USED = {
    *("qkv_proj", "query_key_value", "c_attn", "o_proj", "out_proj", "c_proj", "dense"),
    *("gate_up_proj", "up_proj", "fc1", "c_fc", "dense_h_to_4h"),
    *("down_proj", "fc2", "dense_4h_to_h"),
}
"""The projections of attention and MLP, which no block builds in vain."""


def fill_tied_weights(
    model: nn.Module, model_config: ModelConfig, loaded: set[str] | None
) -> set[str] | None:
    """The names of the parameters that have weights, after filling a tied one.

    If the config ties the head and the embedding, and the checkpoint has only one of
    them, that one serves as both.
    """
    if loaded is None or model_config.runner_type != "generate":
        return loaded
    if not _is_tied(model_config) or not (pair := _get_untied_lm_head(model)):
        return loaded
    empty = _empty_layers(model, loaded)
    embedding = next(
        name for name, layer in model.named_modules() if layer is pair.embed_tokens
    )
    if pair.name in empty and embedding not in empty:
        pair.tie(model)
        return loaded | {f"{pair.name}.weight"}
    if embedding in empty and pair.name not in empty:
        head = pair.lm_head.get_parameter("weight")
        pair.embed_tokens.get_parameter("weight").data.copy_(head.data)
        return loaded | {f"{embedding}.weight"}
    return loaded


def check_missing_weights(
    model: nn.Module, model_config: ModelConfig, loaded: set[str] | None
) -> None:
    """Raise `ValueError` for a missing head or projection, and warn of other layers.

    This covers the layers that `track_weights_loading` exempts. Draft and pooling
    models get their head elsewhere, or need none.
    """
    if loaded is None or model_config.runner_type != "generate":
        return
    empty = _empty_layers(model, loaded)
    heads = [
        n for n, layer in model.named_modules() if isinstance(layer, ParallelLMHead)
    ]
    if len(heads) == 1 and heads[0] in empty and not _is_tied(model_config):
        raise ValueError(
            f"The checkpoint has no {heads[0]}.weight, and its config does not "
            "tie the head to the embedding. If they are tied, set "
            '"tie_word_embeddings": true in config.json or in hf_overrides. '
            "Otherwise save the checkpoint again with its head."
        )
    if gaps := _gaps_in_blocks(model, set(empty)):
        raise ValueError(
            f"The checkpoint has no weights for {', '.join(gaps[:8])}, though it has "
            "them for other blocks. Save or download it again. If the model never "
            'uses these layers, set "enable_weights_track": false in '
            "model_loader_extra_config."
        )
    if empty:  # Not an error: some models build layers that they never use.
        logger.warning(
            "The checkpoint has no weights for %d layers, so the output may be "
            "garbage: %s",
            len(empty),
            ", ".join(empty[:8]),
        )


def _is_tied(model_config: ModelConfig) -> bool:
    """Whether the config ties the head and the embedding, whatever the model did.

    Some model classes ignore the setting, and a stored head unties the config.
    """
    return model_config.word_embeddings_untied_by_checkpoint or any(
        getattr(config, "tie_word_embeddings", False)
        for config in (model_config.hf_config, model_config.hf_text_config)
    )


def _empty_layers(model: nn.Module, loaded: set[str]) -> list[str]:
    """The names of the linear layers and embeddings that got no weight."""
    # By identity, since a tied parameter is loaded under one of its names.
    named = model.named_parameters(remove_duplicate=False)
    filled = {id(parameter) for name, parameter in named if name in loaded}
    return [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, LinearBase | VocabParallelEmbedding)
        and (own := _weights_of(layer))
        and own.isdisjoint(filled)
    ]


def _gaps_in_blocks(model: nn.Module, empty: set[str]) -> list[str]:
    """The empty projections that have their weights in another block."""

    def role(name: str) -> str:
        return re.sub(r"\.\d+\.", ".", name)

    filled_roles = {
        role(name)
        for name, layer in model.named_modules()
        if isinstance(layer, LinearBase) and name not in empty and _weights_of(layer)
    }
    return sorted(
        name
        for name in empty
        if name.rpartition(".")[2] in _ALWAYS_USED and role(name) in filled_roles
    )


def _weights_of(layer: nn.Module) -> set[int]:
    """The identities of the layer's parameters, less its bias and empty ones."""
    named = layer.named_parameters()
    return {id(p) for name, p in named if p.numel() and name != "bias"}
