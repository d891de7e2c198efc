# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps the merging and aborting of thousands of completions linear in their number."""

from vllm.outputs import RequestOutput

_FEW = 32


class OutputMerger:
    """Merges a request's new outputs into the one that waits for its reader.

    `RequestOutput.add` searches the waiting completions for each new one. This knows
    where each stands, and shows `add` only those that it needs.
    """

    def __init__(self) -> None:
        self._places: dict[int, int] = {}
        """By a completion's index, its place in the waiting output."""

    def reset(self) -> None:
        """Call it when another output begins to wait."""
        self._places.clear()

    def add(self, waiting: RequestOutput, new: RequestOutput, aggregate: bool) -> None:
        """Change `waiting` as `waiting.add(new, aggregate)` does."""
        completions = waiting.outputs
        if len(completions) <= _FEW:
            waiting.add(new, aggregate=aggregate)
            return
        # Merging only appends, so the places that are known stay right.
        for place in range(len(self._places), len(completions)):
            self._places[completions[place].index] = place
        indices = {each.index for each in new.outputs}
        places = [self._places[index] for index in indices if index in self._places]
        waiting.outputs = needed = [completions[place] for place in places]
        waiting.add(new, aggregate=aggregate)
        for place, merged in zip(places, needed, strict=False):
            completions[place] = merged
        completions.extend(needed[len(places) :])
        waiting.outputs = completions


def child_index(child_request_id: str) -> int:
    """The child request's index among the `n` of its parent.

    Aborted in this order, each child is first in the list that it is removed from.
    """
    return int(child_request_id.partition("_")[0])
