# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps the merging and aborting of thousands of completions linear in their number."""

import copy
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.outputs import CompletionOutput, RequestOutput

_FEW = 32


def candidates(
    output: "RequestOutput", index: int
) -> Iterable[tuple[int, "CompletionOutput"]]:
    """The completions that may have this index, each with its place in `outputs`."""
    completions = output.outputs
    if len(completions) <= _FEW:
        return enumerate(completions)
    # Merging only appends, so the places that are known stay right.
    places: dict[int, int] = vars(output).setdefault("_places", {})
    for place in range(len(places), len(completions)):
        places[completions[place].index] = place
    return [(places[index], completions[places[index]])] if index in places else ()


def with_completions(
    output: "RequestOutput", completions: list["CompletionOutput"]
) -> "RequestOutput":
    """A copy of the output that has these completions instead of its own."""
    changed = copy.copy(output)
    changed.outputs = completions
    vars(changed).pop("_places", None)
    return changed


def child_index(child_request_id: str) -> int:
    """Its place among the `n`. In that order, each is first in the list it leaves."""
    return int(child_request_id.partition("_")[0])
