# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Which engine options an adapter's rows need, and what those cost in memory."""

from collections.abc import Mapping
from dataclasses import dataclass

from vllm.vocab.own_rows.differences import MAX_OWN_ROWS, OwnRows
from vllm.vocab.own_rows.saved import SavedTable, Table
from vllm.vocab.tensors import VocabRowsError


@dataclass(frozen=True)
class Offer:
    """The sizes of an engine's model, and the room that its options give adapters."""

    rows: int
    """The checkpoint's."""
    used: int
    """How many of the rows, from the first on, are not padding."""
    row_bytes: int
    is_tied: bool
    max_loras: int
    extra_rows: int
    whole_slots: int
    lacks: Mapping[Table, str]
    """The tables that adapters may not change, each with the option that allows it."""
    pads_embedding_factor: bool
    """Whether LoRA on the embedding may be for fewer ids than the model uses."""


@dataclass(frozen=True)
class Need:
    cause: str
    option: str
    bytes: int
    """What the option reserves for adapters' rows, on all ranks together."""
    is_met: bool

    def __str__(self) -> str:
        return (
            f"{self.cause}: that needs {self.option} ({self.bytes / 2**20:,.1f} MiB)."
        )


def find_needs(
    tables: Mapping[Table, SavedTable],
    own: Mapping[Table, OwnRows | None] | None,
    offer: Offer,
) -> list[Need]:
    """One entry for each option that the adapter needs.

    `own` is None if the rows were not compared with the model's: then a table is taken
    to differ whole if it was trained, and else not at all. Raises `VocabRowsError` if
    no option would serve the adapter.
    """
    needs: dict[str, Need] = {}
    for table, saved in tables.items():
        _check_covers_tokens(table, saved, offer)
        has_rows = saved.is_trained if own is None else own.get(table) is not None
        changed = saved.token_rows or saved.factor or (has_rows and saved.weight)
        if changed and (option := offer.lacks.get(table)):
            cost = 2 * offer.max_loras * MAX_OWN_ROWS * offer.row_bytes
            cause = f"{changed}, and changes the {table}"
            needs.setdefault(option, Need(cause, option, cost, False))
    found = [_extra_rows(tables, offer), _whole_slot(tables, own, offer)]
    return [*needs.values(), *filter(None, found)]


def require(needs: list[Need]) -> None:
    """Raise `VocabRowsError` with all needs that are not met, if there is one."""
    if unmet := [str(need) for need in needs if not need.is_met]:
        remedy = "Start the engine so, or merge the adapter into the model."
        raise VocabRowsError(" ".join([*unmet, remedy]))


def _check_covers_tokens(table: Table, saved: SavedTable, offer: Offer) -> None:
    """A short factor, or a short copy that was not trained, leaves the other ids be."""
    whole = [saved.weight] if saved.is_trained else []
    if table == "embedding" and not offer.pads_embedding_factor:
        whole.append(saved.factor)
    for found, size in saved.sizes().items():
        if size < offer.used and found in map(str, whole):
            raise VocabRowsError(
                f"{found}: it is for {size} ids, but the model has {offer.rows} rows, "
                f"and uses {offer.used} of them. Serve it with the model that it was "
                "trained on."
            )


def _extra_rows(tables: Mapping[Table, SavedTable], offer: Offer) -> Need | None:
    sizes: dict[str, int] = {}
    for saved in tables.values():
        sizes |= saved.sizes()
        if saved.token_ids:
            sizes[str(saved.token_rows)] = max(saved.token_ids) + 1
    if (size := max(sizes.values(), default=0)) <= offer.rows:
        return None
    extra, found = size - offer.rows, max(sizes, key=sizes.__getitem__)
    copies = (1 if offer.is_tied else 2) + 2 * (offer.max_loras + offer.whole_slots)
    return Need(
        f"{found}, for {size} ids, but the model has {offer.rows} rows",
        f"--lora-extra-vocab-size={extra}",
        extra * copies * offer.row_bytes,
        extra <= offer.extra_rows,
    )


def _whole_slot(
    tables: Mapping[Table, SavedTable],
    own: Mapping[Table, OwnRows | None] | None,
    offer: Offer,
) -> Need | None:
    for table, saved in tables.items():
        if own is None and saved.is_trained:
            cause = f"{saved.weight}, and is in modules_to_save"
        elif own and (rows := own.get(table)) and rows.is_whole:
            found = saved.weight or saved.token_rows
            cause = f"{found}, and over {MAX_OWN_ROWS} of its rows are not the model's"
            if saved.weight and not saved.is_trained:
                cause += " (if it was not trained, save it with "
                cause += "save_embedding_layers=False)"
        else:
            continue
        cost = 2 * (offer.rows + offer.extra_rows) * offer.row_bytes
        return Need(cause, "--max-lora-whole-embeddings=1", cost, offer.whole_slots > 0)
    return None
