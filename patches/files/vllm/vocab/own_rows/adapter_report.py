# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What an engine would do with an adapter's rows, by the engine's own rules."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from vllm.vocab.id_ranges import format_ids
from vllm.vocab.own_rows.differences import ModelTable, OwnRows, find_own_rows
from vllm.vocab.own_rows.needs import Offer, find_needs, require
from vllm.vocab.own_rows.saved import SavedTable, Table, table_of, tie
from vllm.vocab.report import Report
from vllm.vocab.rows import with_mean_rows
from vllm.vocab.tensors import VocabRowsError


@dataclass
class AdapterReport(Report):
    """The result of `vllm vocab --adapter`, whose `--json` has these keys too."""

    adapter_loads: bool = False
    adapter_rows: dict[Table, list[int] | str] = field(default_factory=dict)
    """For each table of which it has its own rows, their ids, or "whole"."""
    adapter_options: dict[str, int] = field(default_factory=dict)
    """The engine options that it needs, each with the bytes that it reserves."""

    def refuse(self, cause: Exception) -> None:
        self.refusal = f"Cannot serve the adapter. {cause}"

    def more_facts(self) -> dict[str, str]:
        rows = [
            f"the whole {table}"
            if isinstance(ids, str)
            else f"{format_ids(ids)} of the {table}"
            for table, ids in self.adapter_rows.items()
        ]
        return {
            "Adapter's own rows": "; ".join(rows) or "none",
            "Adapter needs": " ".join(self.adapter_options) or "no option",
            "Adapter loads here": "yes" if self.adapter_loads else "no",
        }


def report_on_adapter(
    model: Report,
    weights: Mapping[str, torch.Tensor],
    tables: dict[Table, SavedTable],
    offer: Offer,
) -> AdapterReport:
    """The model's report, with its adapter's. `weights` are those of the model."""
    report = AdapterReport(**vars(model))
    if tables and offer.is_tied:
        first, *others = (weights[name] for name in model.checkpoint_rows)
        tie(tables, all(map(first.equal, others)))
    try:
        own: dict[Table, OwnRows | None] = {}
        for table, saved in sorted(tables.items()):
            size = max([offer.rows, *saved.sizes().values()])
            size = max([size, *(i + 1 for i in saved.token_ids)])
            held = _model_table(table, model, weights, size, offer)
            own[table] = rows = find_own_rows(saved, held, offer.rows, offer.used)
            if rows:
                ids = rows.positions.tolist()
                report.adapter_rows[table] = "whole" if rows.is_whole else ids
        needs = find_needs(tables, own, offer)
        report.adapter_options = {need.option: need.bytes for need in needs}
        require(needs)
        report.adapter_loads = True
    except VocabRowsError as e:
        report.refuse(e)
    return report


def _model_table(
    table: Table,
    model: Report,
    weights: Mapping[str, torch.Tensor],
    size: int,
    offer: Offer,
) -> ModelTable:
    """The checkpoint's table, with `size` rows. A tied head is the embedding."""
    names = {
        table_of(name.removesuffix(".weight")): name for name in model.checkpoint_rows
    }
    name = names.get(table, names["embedding"])
    weight, bias = weights[name], weights.get(name.removesuffix("weight") + "bias")
    is_plain = weight.is_floating_point() and weight.dtype.itemsize > 1
    is_plain &= table in names or offer.is_tied  # A packed head has another name.
    return ModelTable(
        range(size),
        weight.shape[1],
        with_mean_rows(weight[: offer.rows], 0, size) if is_plain else None,
        None if bias is None else with_mean_rows(bias[: offer.rows], 0, size),
    )
