# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Masks a batch's padding, except where a request's adapter has a token for it."""

from collections.abc import Collection
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
import torch


class Batch(Protocol):
    """The fields of a model runner's batch that `AdapterMask` reads."""

    idx_mapping_np: npt.NDArray[np.integer[Any]]
    """Each request's slot."""
    expanded_idx_mapping: torch.Tensor
    """The slot of each row of logits. With drafts, a request has several rows."""


class AdapterMask:
    """Masks padding ids, but lets each request sample its adapter's own tokens.

    Requests are known by their slot in the model runner. Nothing waits for a GPU.
    """

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._own_ids: dict[int, frozenset[int]] = {}
        self._tables: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None = None

    def add(self, slot: int, own_ids: Collection[int] | None) -> None:
        """Let the request in this slot sample these ids."""
        if own_ids:
            self._own_ids[slot], self._tables = frozenset(own_ids), None

    def remove(self, slot: int) -> None:
        if self._own_ids.pop(slot, None):
            self._tables = None

    def fill(self, logits: torch.Tensor, masked: torch.Tensor, batch: Batch) -> None:
        """Set the `masked` columns to -inf in place, except each row's own ids."""
        if not self._own_ids or self._own_ids.keys().isdisjoint(batch.idx_mapping_np):
            logits.index_fill_(-1, masked, -torch.inf)
            return
        if self._tables is None:
            self._tables = self._build_tables(logits.device)
        columns, kind_of_slot, owns = self._tables
        before = logits[:, columns]
        logits.index_fill_(-1, masked, -torch.inf)
        is_own = owns[kind_of_slot[batch.expanded_idx_mapping]]
        logits.index_copy_(-1, columns, before.where(is_own, logits[:, columns]))

    def _build_tables(
        self, device: torch.device
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The tensors that `fill` looks up each row's own ids in.

        They are: all adapters' own ids; each slot's kind (slots with the same ids share
        one); and which of the ids each kind owns.
        """
        kinds = list(dict.fromkeys([frozenset[int](), *self._own_ids.values()]))
        columns = sorted(kinds[0].union(*kinds))
        kind_of_slot = [0] * self._num_slots
        for slot, ids in self._own_ids.items():
            kind_of_slot[slot] = kinds.index(ids)
        owns = [[i in ids for i in columns] for ids in kinds]

        def send(values: object) -> torch.Tensor:
            on_host = torch.tensor(
                values, device="cpu", pin_memory=device.type == "cuda"
            )
            return on_host.to(device, non_blocking=True)

        return send(columns), send(kind_of_slot), send(owns)
