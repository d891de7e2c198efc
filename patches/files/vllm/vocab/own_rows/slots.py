# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Holds active adapters' own rows on the device, and applies them in a step.

All memory is reserved at the start, and no step waits for the device. A slot is one of
upstream's `max_loras`; a whole table takes one of a few larger slots as well.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from vllm.vocab.own_rows.differences import OwnRows


@dataclass(frozen=True)
class Room:
    """The sizes of one table's slots on one rank."""

    first_id: int
    num_ids: int
    width: int
    slots: int
    rows_per_slot: int
    whole_slots: int
    dtype: torch.dtype
    device: torch.device

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype or self.dtype, device=self.device)


class EmbeddingSlots:
    """Adapters' rows of the embedding. Shapes are fixed, so CUDA graphs can hold it."""

    def __init__(self, room: Room, slot_of_token: torch.Tensor) -> None:
        """`slot_of_token` is upstream's buffer, with -1 for a token without adapter."""
        self._first_id, self._room = room.first_id, room
        self._slot_of_token = slot_of_token
        self._first_whole = room.slots * room.rows_per_slot
        count = self._first_whole + room.whole_slots * room.num_ids
        self._rows = room.zeros(count, room.width)
        self._row_of_id = room.zeros(room.slots, room.num_ids, dtype=torch.int32) - 1

    def set(self, slot: int, own: OwnRows | None, whole_slot: int) -> None:
        """Give the slot these rows, instead of those that it had."""
        self._row_of_id[slot] = -1
        if own is None:
            return
        start = slot * self._room.rows_per_slot
        if own.is_whole:
            start = self._first_whole + whole_slot * self._room.num_ids
        end, device = start + len(own.positions), self._room.device
        self._rows[start:end] = own.weight
        rows = torch.arange(start, end, dtype=torch.int32, device=device)
        self._row_of_id[slot, own.positions.to(device)] = rows

    def replace(self, token_ids: torch.Tensor, embedded: torch.Tensor) -> torch.Tensor:
        """`embedded`, with the adapters' rows for those ids that this rank holds.

        A draft model that shares the layer may get another request's rows. That can
        change what it proposes, but not the output.
        """
        count = token_ids.numel()
        if count > self._slot_of_token.shape[0]:
            return embedded  # These are not a batch's tokens.
        slots = self._slot_of_token[:count].view(token_ids.shape)
        positions = token_ids - self._first_id
        num_slots, num_ids = self._row_of_id.shape
        # Past a batch's end, and after deep sleep, the buffers may hold anything.
        safe_slots = slots.clamp(0, num_slots - 1)
        safe_positions = positions.clamp(0, num_ids - 1)
        rows = self._row_of_id[safe_slots, safe_positions]
        is_own = (slots >= 0) & (positions == safe_positions) & (rows >= 0)
        own = F.embedding(rows.clamp(0, self._rows.shape[0] - 1), self._rows)
        return own.where(is_own.unsqueeze(-1), embedded)


class HeadSlots:
    """Adapters' rows of the head.

    The head runs outside CUDA graphs, so it does only what the batch's adapters need.
    """

    def __init__(self, room: Room, slot_of_row: torch.Tensor, has_bias: bool) -> None:
        """`slot_of_row` is upstream's buffer, with -1 for logits without adapter."""
        self._room, self._slot_of_row = room, slot_of_row
        # With the slot second, the first n rows of all slots lie together.
        single = room.rows_per_slot, room.slots
        whole = room.whole_slots, room.num_ids
        self._rows = room.zeros(*single, room.width)
        self._whole = room.zeros(*whole, room.width)
        self._bias = room.zeros(*single) if has_bias else None
        self._whole_bias = room.zeros(*whole) if has_bias else None
        self._columns = room.zeros(*single[::-1], dtype=torch.int64)
        self._is_own = room.zeros(*single[::-1], dtype=torch.bool)
        self._counts: dict[int, int] = {}
        """How many rows each slot has, if it has single ones."""
        self._wholes: dict[int, tuple[int, int]] = {}
        """Each slot's whole slot and its number of rows, if it has one."""
        self.batch_slots = frozenset[int]()
        """The slots of the present batch."""

    def set(self, slot: int, own: OwnRows | None, whole_slot: int) -> None:
        """Give the slot these rows, instead of those that it had."""
        self._counts.pop(slot, None)
        self._wholes.pop(slot, None)
        positions = torch.arange(0, device="cpu")
        if own and own.is_whole:
            count = len(own.positions)
            self._wholes[slot] = whole_slot, count
            self._whole[whole_slot, :count] = own.weight
            if self._whole_bias is not None and own.bias is not None:
                self._whole_bias[whole_slot, :count] = own.bias
        elif own:
            positions = own.positions
            self._counts[slot] = count = len(positions)
            self._rows[:count, slot] = own.weight
            if self._bias is not None and own.bias is not None:
                self._bias[:count, slot] = own.bias
        # The slot's other entries get columns of their own, and leave those unchanged.
        entries = torch.arange(self._room.rows_per_slot, device="cpu")
        spare = entries[~torch.isin(entries, positions)]
        self._columns[slot] = torch.cat([positions, spare])[: len(entries)]
        self._is_own[slot] = entries < len(positions)

    def replace(
        self,
        hidden_states: torch.Tensor,
        logits: torch.Tensor,
        spans: Iterable[tuple[slice, int]] | None = None,
    ) -> None:
        """Give this rank's `logits` the scores of the adapters' rows, in place.

        `spans` gives ranges of rows with their slots, if they are not the sampled ones.
        """
        singles = self.batch_slots & self._counts.keys()
        wholes = self.batch_slots & self._wholes.keys()
        if not (singles or wholes):
            return
        slots = self._slot_of_row[: len(logits)]
        if spans is not None:
            slots = slots.new_full((len(logits),), -1)
            for rows, slot in spans:
                slots[rows] = slot
        hidden_states = hidden_states.to(self._rows.dtype)
        if singles:
            self._replace_singles(hidden_states, logits, slots, singles)
        for slot in wholes:
            whole_slot, count = self._wholes[slot]
            at = whole_slot, slice(count)
            bias = None if self._whole_bias is None else self._whole_bias[at]
            scores = F.linear(hidden_states, self._whole[at], bias).to(logits.dtype)
            old = logits[:, :count]
            torch.where((slots == slot)[:, None], scores, old, out=old)

    def _replace_singles(
        self,
        hidden_states: torch.Tensor,
        logits: torch.Tensor,
        slots: torch.Tensor,
        singles: frozenset[int],
    ) -> None:
        count = max(self._counts[slot] for slot in singles)
        bias = None if self._bias is None else self._bias[:count].flatten()
        scores = F.linear(hidden_states, self._rows[:count].flatten(0, 1), bias)
        has_adapter = slots >= 0
        slots = slots.where(has_adapter, min(singles))
        picked = slots[:, None, None].expand(-1, count, 1)
        scores = scores.unflatten(1, (count, -1)).gather(2, picked)[:, :, 0]
        columns = self._columns[slots, :count]
        is_own = self._is_own[slots, :count] & has_adapter[:, None]
        old = logits.gather(1, columns)
        logits.scatter_(1, columns, scores.to(logits.dtype).where(is_own, old))
