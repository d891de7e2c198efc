# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Tells which padding rows have been given other weights.

It compares the rows themselves, since a trainer may write to a model's parameters
without calling anything of the engine's.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch

REQUESTS_BETWEEN_LOOKS = 256
"""An engine in the trainer's process compares the rows after this many requests, even
if it is never idle.
"""


@dataclass(frozen=True)
class _Rows:
    """The watched rows of one tensor."""

    layer: torch.nn.Module
    name: str
    ids: torch.Tensor
    positions: torch.Tensor
    original: torch.Tensor


class PaddingWatch:
    """Keeps a copy of this rank's padding rows on the host, where sleep spares it."""

    def __init__(
        self, ids: Collection[int], shards: Iterable[tuple[torch.nn.Module, range]]
    ) -> None:
        """Copy the rows of `ids`, for later comparison.

        `shards` are the embedding and the head, each with the ids that it holds.
        """
        watched: dict[int, _Rows] = {}  # Tied layers share a tensor.
        for layer, held in shards:
            if not (own := [i for i in ids if i in held]):
                continue
            own_ids = torch.tensor(own, device="cpu")
            positions = own_ids - held.start
            for name in ("weight", "bias"):
                if (rows := _read(layer, name, positions)) is not None:
                    tensor = id(getattr(layer, name))
                    watched[tensor] = _Rows(layer, name, own_ids, positions, rows)
        self._watched = list(watched.values())

    def changed_ids(self) -> frozenset[int] | None:
        """The ids whose rows differ from the copy, or None while layers are reloaded.

        A row of zeros is still padding: it fills up an update that has fewer rows.
        """
        changed: set[int] = set()
        for watched in self._watched:
            rows = _read(watched.layer, watched.name, watched.positions)
            if rows is None or rows.shape != watched.original.shape:
                return None
            if not torch.equal(rows, watched.original):
                differs = (rows != watched.original).any(1) & (rows != 0).any(1)
                changed.update(watched.ids[differs].tolist())
        return frozenset(changed)


def _read(
    layer: torch.nn.Module, name: str, positions: torch.Tensor
) -> torch.Tensor | None:
    """The bytes of these rows, or None if the tensor has no plain row for each id."""
    tensor = getattr(layer, name, None)
    if (
        not isinstance(tensor, torch.Tensor)
        or hasattr(tensor, "__tensor_flatten__")  # It wraps quantized tensors.
        or tensor.is_meta
        or tensor.shape[:1] != (getattr(layer, "num_embeddings_per_partition", 0),)
        or not tensor.is_contiguous()
    ):
        return None
    table = tensor.detach().view(len(tensor), -1).view(torch.uint8)
    return table.index_select(0, positions.to(table.device)).cpu()
