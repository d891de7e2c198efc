# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps a model working when a weight update has the wrong vocabulary rows."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import torch

from vllm.config import VllmConfig
from vllm.model_executor.model_loader.reload import lifecycle
from vllm.model_executor.model_loader.reload.layerwise import (
    LOADING_LAYERS,
    _place_kernel_tensors,
    get_layerwise_info,
)
from vllm.vocab.tensors import VocabRowsError, vocab_tensor_rows
from vllm.vocab.v1.config.model_size import read_shapes, row_policy


def check_update(
    vllm_config: VllmConfig,
    model: torch.nn.Module,
    weights: Iterable[tuple[str, torch.Tensor]] | None,
    path: str | None,
) -> None:
    """Refuse the update before it writes anything, if its shapes can be seen."""
    if weights is None:
        shapes = read_shapes(vllm_config.model_config, vllm_config.load_config, path)
    elif isinstance(weights, Collection):
        shapes = {name: weight.shape for name, weight in weights}
    else:
        return
    policy = row_policy(vllm_config)
    # A model may size a layer by its own rules.
    built = {getattr(layer, "org_vocab_size", None) for layer in model.modules()}
    for name, rows in vocab_tensor_rows(shapes, policy.size).items():
        if rows not in built:
            policy.check(name, shapes[name], 0, policy.size, policy.size)


@contextmanager
def restore_if_refused(model: torch.nn.Module) -> Iterator[None]:
    """Give the layers that a refused stream has not finished their weights back.

    A layerwise reload keeps them on the meta device until it ends.
    """
    try:
        yield
    except VocabRowsError:
        for layer in model.modules():
            info = get_layerwise_info(layer)
            if info.can_load() and info.kernel_tensors is not None:
                _place_kernel_tensors(layer, info)
                info.reset()
        LOADING_LAYERS.clear()
        lifecycle._weight_update_active = False
        raise
