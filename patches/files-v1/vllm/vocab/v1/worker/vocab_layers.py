# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Finds a model's embedding and head on this rank."""

import torch

from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.vocab.own_rows.differences import ModelTable
from vllm.vocab.own_rows.saved import Table, table_of
from vllm.vocab.v1.config.adapter_room import is_vocab_module


class VocabLayers:
    """The layers that have a row for each of the model's ids, if beyond doubt."""

    def __init__(self, model: torch.nn.Module, size: int) -> None:
        found: dict[Table, set[VocabParallelEmbedding]] = {}
        processors = set()
        for name, layer in model.named_modules(remove_duplicate=False):
            name = name.removesuffix(".base_layer")
            if isinstance(layer, LogitsProcessor) and layer.org_vocab_size == size:
                processors.add(layer)
            elif (
                isinstance(layer, VocabParallelEmbedding)
                and layer.org_vocab_size == size
                and is_vocab_module(name)
            ):
                found.setdefault(table_of(name), set()).add(layer)
        if "embedding" in found:
            found.setdefault("head", found["embedding"])  # As in Gemma 2.
        self.processor = processors.pop() if len(processors) == 1 else None
        """It computes the head's logits."""
        if self.processor is None:
            found.pop("head", None)
        self.layers = {t: next(iter(ls)) for t, ls in found.items() if len(ls) == 1}

    def share_weights(self) -> bool:
        """False if this rank has both tables, and they are two tensors."""
        weights = [getattr(layer, "weight", None) for layer in self.layers.values()]
        return len({id(weight) for weight in weights}) == 1

    def table(self, table: Table) -> ModelTable:
        """This rank's part of the table, with the weights that it has now."""
        layer = self.layers[table]
        held = layer.shard_indices
        ids = range(held.org_vocab_start_index, held.org_vocab_end_index)
        weight = getattr(layer, "weight", None)
        is_plain = (
            isinstance(weight, torch.Tensor)
            and not hasattr(weight, "__tensor_flatten__")  # It wraps quantized tensors.
            and weight.dtype == layer.params_dtype
            and weight.shape
            == (layer.num_embeddings_per_partition, layer.embedding_dim)
        )
        bias = getattr(layer, "bias", None)
        return ModelTable(ids, layer.embedding_dim, weight if is_plain else None, bias)
