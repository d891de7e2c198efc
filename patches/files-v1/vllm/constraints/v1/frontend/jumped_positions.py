# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Remembers which of a sequence's tokens were appended, not sampled."""

from bisect import bisect_left

from vllm.v1.engine import EngineCoreOutput


class JumpedPositions:
    """The places of one sequence's jumped tokens."""

    def __init__(self) -> None:
        self._places: list[int] = []

    def note(self, output: EngineCoreOutput, num_earlier: int) -> None:
        """Take the next output's jump, before a stop string can cut it short."""
        if output.num_jumped_tokens:
            end = num_earlier + len(output.new_token_ids)
            self._places.extend(range(end - output.num_jumped_tokens, end))

    def among_last(self, count: int, num_tokens: int) -> list[int]:
        """The jumped tokens' indices in the last `count` of all `num_tokens`."""
        if not (places := self._places):
            return []
        start = num_tokens - count
        found = places[bisect_left(places, start) : bisect_left(places, num_tokens)]
        return [place - start for place in found] if start else found
