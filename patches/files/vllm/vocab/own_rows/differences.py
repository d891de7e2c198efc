# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Finds the rows in which an adapter differs from its model."""

from dataclasses import dataclass

import torch

from vllm.vocab.own_rows.saved import SavedTable
from vllm.vocab.tensors import VocabRowsError

MAX_OWN_ROWS = 512
"""An adapter that changes more of a table's rows replaces the table whole."""

_ROUNDING = 2**-7
"""Weights that differ by less than this share may be the same, once kept in 16 bits."""
_SMALLEST = 2**-23
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class ModelTable:
    """The model's embedding or head, or the part of it that one rank holds."""

    ids: range
    width: int
    weight: torch.Tensor | None
    """A row for each of `ids`. None if it is quantized."""
    bias: torch.Tensor | None = None


@dataclass(frozen=True)
class OwnRows:
    """The rows that an adapter has instead of those of a `ModelTable`."""

    positions: torch.Tensor
    """Their places in that table, in order. If `is_whole`, they count up from 0."""
    weight: torch.Tensor
    bias: torch.Tensor | None
    is_whole: bool


def find_own_rows(
    saved: SavedTable, model: ModelTable, rows: int, used: int
) -> OwnRows | None:
    """The adapter's own rows among the model's ids, or None if it has none.

    The checkpoint has `rows` rows, and tokens for the first `used`. Raises
    `VocabRowsError` if the tensors do not belong to this model.
    """
    _check_shapes(saved, model)
    held = slice(model.ids.start, model.ids.stop)
    weight = saved.weight.tensor[held] if saved.weight else None
    bias = saved.bias.tensor[held] if saved.bias else None
    by_token = {
        token_id - held.start: row
        for row, token_id in enumerate(saved.token_ids)
        if token_id in model.ids
    }
    own, first_extra = set(by_token), rows - held.start
    if weight is not None and model.weight is not None:
        own |= _differing(weight, model.weight, first_extra)
    elif weight is not None:
        # A copy that was not trained has new rows only where the model has no token.
        first = 0 if saved.is_trained else max(used - held.start, 0)
        own.update(range(first, len(weight)))
    if bias is not None and model.bias is not None:
        own |= _differing(bias[:, None], model.bias[:, None], first_extra)
    if not own:
        return None

    is_whole = sum(position < first_extra for position in own) > MAX_OWN_ROWS
    count = max(max(own) + 1, 0 if weight is None else len(weight))
    positions = torch.tensor(range(count) if is_whole else sorted(own), device="cpu")
    places = {position: place for place, position in enumerate(positions.tolist())}
    taken = _take(positions, weight, model.weight, model.width)
    if by_token:
        assert saved.token_rows
        token_rows = saved.token_rows.tensor[list(by_token.values())]
        taken = taken.to(torch.promote_types(taken.dtype, token_rows.dtype))
        taken[[places[position] for position in by_token]] = token_rows.to(taken)
    if is_whole and weight is None and model.weight is None:
        raise VocabRowsError(
            f"{saved.token_rows}, but a quantized layer can have only {MAX_OWN_ROWS} "
            "of its rows replaced. Merge the adapter into the model."
        )
    if model.bias is None:
        return OwnRows(positions, taken, None, is_whole)
    own_bias = None if bias is None else bias[:, None]
    biases = _take(positions, own_bias, model.bias[:, None], 1)
    return OwnRows(positions, taken, biases[:, 0], is_whole)


def _check_shapes(saved: SavedTable, model: ModelTable) -> None:
    remedy = "Serve it with the model that it was trained on."
    for named in filter(None, (saved.weight, saved.token_rows)):
        if named.tensor.shape[1] != model.width:
            raise VocabRowsError(
                f"{named}, but the model's rows have {model.width} values. {remedy}"
            )
    if saved.bias and model.bias is None:
        raise VocabRowsError(f"{saved.bias}, but the model has no such bias. {remedy}")


def _differing(saved: torch.Tensor, model: torch.Tensor, first_extra: int) -> set[int]:
    """The positions of the rows that differ by more than rounding.

    It stops once they are too many to be served as single rows.
    """
    found: set[int] = set()
    for start in range(0, len(saved), _ROWS_AT_ONCE):
        ours = saved[start : start + _ROWS_AT_ONCE].to(model.device)
        theirs = model[start : start + len(ours)]
        if ours.dtype == theirs.dtype and torch.equal(ours, theirs):
            continue
        is_same = ours.float().isclose(theirs.float(), _ROUNDING, _SMALLEST).all(1)
        found.update(((~is_same).nonzero()[:, 0] + start).tolist())
        if sum(position < first_extra for position in found) > MAX_OWN_ROWS:
            break
    return found


def _take(
    positions: torch.Tensor,
    saved: torch.Tensor | None,
    model: torch.Tensor | None,
    width: int,
) -> torch.Tensor:
    """A copy of these rows on the host: the adapter's, else the model's, else zeros."""
    count = 0 if saved is None else int((positions < len(saved)).sum())
    parts = [] if saved is None else [saved[positions[:count]].cpu()]
    if len(rest := positions[count:]) and model is None:
        parts.append(torch.zeros(len(rest), width, device="cpu"))
    elif len(rest) and model is not None:
        parts.append(model[rest.to(model.device)].cpu())
    return torch.cat(parts) if len(parts) > 1 else parts[0]
