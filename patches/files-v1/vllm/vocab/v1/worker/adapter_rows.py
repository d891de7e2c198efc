# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Gives a rank's LoRA manager the rows that adapters bring along.

Each rank compares, holds and applies only its own part of a table, before upstream
joins the ranks' results. So adapters' rows add no communication.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.logger import init_logger
from vllm.lora.layers import LoRAMapping, LoRAMappingType
from vllm.vocab.own_rows.differences import MAX_OWN_ROWS, OwnRows, find_own_rows
from vllm.vocab.own_rows.needs import find_needs, require
from vllm.vocab.own_rows.saved import SavedTable, Table, tie
from vllm.vocab.own_rows.slots import EmbeddingSlots, HeadSlots, Room
from vllm.vocab.tensors import VocabRowsError
from vllm.vocab.v1.config.adapter_room import find_offer, served_tables
from vllm.vocab.v1.worker.unused_weights import check_all_are_used
from vllm.vocab.v1.worker.vocab_layers import VocabLayers

if TYPE_CHECKING:
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.model_manager import LoRAModelManager

logger = init_logger(__name__)


class AdapterRows:
    def __init__(self, manager: "LoRAModelManager", vllm_config: VllmConfig) -> None:
        """Reserve the memory, and attach it to the model's layers."""
        self._manager, self._config = manager, vllm_config.model_config
        self._whole_slots: dict[int, int] = {}
        """The whole slot of each slot that was given one."""
        self._slots: dict[Table, EmbeddingSlots | HeadSlots] = {}
        if self._config is None:  # As in upstream's tests of the manager.
            return
        self._offer = find_offer(vllm_config, manager.lora_config)
        self._started_random = vllm_config.load_config.load_format == "dummy"
        self._model = VocabLayers(manager.model, manager.vocab_size)
        self._runs: dict[Table, bool] = {
            "embedding": get_pp_group().is_first_rank,
            "head": get_pp_group().is_last_rank,
        }
        """Which tables this stage of a pipeline uses."""
        for table in self._model.layers:
            if self._runs[table] and table not in self._offer.lacks:
                self._slots[table] = self._attach(table)

    def take(self, adapter: "LoRAModel") -> None:
        """Turn the adapter's saved tables into its `own_rows`, once.

        Raises `ValueError` if any of its weights cannot be served.
        """
        if adapter.saved_tables is None:
            return
        check_all_are_used(self._manager, adapter)
        if adapter.saved_tables:
            adapter.own_rows = self._find_own_rows(adapter.saved_tables)
        adapter.saved_tables = None

    def activate(self, slot: int, adapter: "LoRAModel") -> None:
        """Copy the adapter's rows into its slot.

        If it needs a whole slot and none is free, the adapter that has not used its own
        for longest is deactivated. The scheduler keeps a batch from needing more.
        """
        ids = self._manager.lora_index_to_id
        taken = {s: w for s, w in self._whole_slots.items() if ids[s] is not None}
        if any(rows.is_whole for rows in adapter.own_rows.values()):
            if len(taken) == self._offer.whole_slots:
                by_age = map(ids.index, self._manager._active_adapters.order)
                oldest = next(each for each in by_age if each in taken)
                self._manager.deactivate_adapter(ids[oldest] or 0)
                del taken[oldest]
            taken[slot] = min({*range(self._offer.whole_slots)} - {*taken.values()})
        self._whole_slots = taken
        for table, slots in self._slots.items():
            slots.set(slot, adapter.own_rows.get(table), taken.get(slot, 0))

    def follow(self, mapping: LoRAMapping) -> None:
        """Note which adapters the next batch has."""
        head = self._slots.get("head")
        if isinstance(head, HeadSlots) and mapping.type == LoRAMappingType.LANGUAGE:
            in_batch, ids = set(mapping.prompt_mapping), self._manager.lora_index_to_id
            head.batch_slots = frozenset(s for s, i in enumerate(ids) if i in in_batch)

    def _attach(self, table: Table) -> EmbeddingSlots | HeadSlots:
        layer, offer = self._model.layers[table], self._offer
        punica = next(iter(self._manager.punica_wrapper_mapping.values()))
        num_ids = layer.num_embeddings_per_partition
        room = Room(
            first_id=layer.shard_indices.org_vocab_start_index,
            num_ids=num_ids,
            width=layer.embedding_dim,
            slots=offer.max_loras,
            rows_per_slot=min(MAX_OWN_ROWS + offer.extra_rows, num_ids),
            whole_slots=offer.whole_slots,
            dtype=self._dtype(table),
            device=torch.device(self._manager.device),
        )
        if table == "embedding":
            layer.adapter_rows = EmbeddingSlots(room, punica._token_lora_indices)
            return layer.adapter_rows
        assert self._model.processor
        has_bias = self._model.table(table).bias is not None
        head = HeadSlots(room, punica._sampler_indices, has_bias)
        self._model.processor.adapter_rows = head
        return head

    def _find_own_rows(self, tables: dict[Table, SavedTable]) -> dict[Table, OwnRows]:
        tables = served_tables(tables, self._manager.lora_config)
        has_trained_head = self._must_apply(tables.get("head"))
        if self._offer.is_tied or self._config.word_embeddings_untied_by_checkpoint:
            tie(tables, self._offer.is_tied or self._model.share_weights())
        if self._manager.is_pooling_model and not has_trained_head:
            tables.pop("head", None)
        own = {t: self._compare(t, tables[t]) for t in tables if self._runs[t]}
        require(find_needs(tables, own, self._offer))
        return {table: rows for table, rows in own.items() if rows}

    def _compare(self, table: Table, saved: SavedTable) -> OwnRows | None:
        if table not in self._model.layers:
            if self._must_apply(saved):
                raise VocabRowsError(
                    f"{saved.token_rows or saved.weight}, but the model's {table} "
                    "cannot be replaced. Merge the adapter into the model."
                )
            return None
        model, offer = self._model.table(table), self._offer
        own = find_own_rows(saved, model, offer.rows, offer.used)
        if saved.weight and not saved.is_trained:
            name = saved.weight.name
            if self._started_random and own and own.is_whole and not offer.whole_slots:
                saved, model = replace(saved, bias=None), replace(model, weight=None)
                own = find_own_rows(saved, model, offer.rows, offer.used)
            if model.weight is None:
                logger.warning(
                    "The model's %s is quantized or random, so it cannot be compared "
                    "with %s. Only that tensor's rows from id %d on are used.",
                    table,
                    name,
                    offer.used,
                )
        # It stays in the host's memory, and trainers often save float32.
        return own and replace(own, weight=own.weight.to(self._dtype(table)))

    def _dtype(self, table: Table) -> torch.dtype:
        if table == "head":
            return self._config.head_dtype
        return self._model.layers[table].params_dtype

    @staticmethod
    def _must_apply(saved: SavedTable | None) -> bool:
        """Whether the adapter has trained rows of this table, not only a copy of it."""
        return bool(saved and (saved.is_trained or saved.token_rows))
