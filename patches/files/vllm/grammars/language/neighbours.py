# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Which of a grammar's lexemes can follow each other, and which can start together."""

import functools
from collections.abc import Callable, Iterator

from .nodes import (
    Alt,
    Lexeme,
    Node,
    Opaque,
    Ref,
    Repeat,
    Rules,
    children,
    descendants,
    is_nullable,
)

Place = Lexeme | Opaque
"""One occurrence of something that the lexer reads, in a grammar."""
_Ends = tuple[bool, int, int]
"""Whether a part can be empty, and the places at which it can begin and end."""


def regex_of(place: Place) -> Node:
    """The regex that the place's neighbours see."""
    return place.item if isinstance(place, Lexeme) else place.outline


def members(bits: int) -> Iterator[int]:
    """The numbers of the bits that are set."""
    while bits:
        yield (number := bits.bit_length() - 1)
        bits ^= 1 << number


class Neighbours:
    """A grammar's `places`, and in `followers` those that can come after each.

    A set of places is an int, with a bit for each index in `places`. A set may have
    places too many, but never too few.
    """

    def __init__(self, rules: Rules) -> None:
        inside = descendants(*rules.values(), into_lexemes=False)
        self.places = [node for node in inside if isinstance(node, Place)]
        self.followers = [0] * len(self.places)
        self._known: dict[Node, _Ends] = {
            place: (isinstance(place, Lexeme) and is_nullable(place.item), bit, bit)
            for index, place in enumerate(self.places)
            for bit in [1 << index]
        }
        self._links: set[tuple[int, int]] = set()
        self._rules: dict[str, _Ends] = dict.fromkeys(rules, (False, 0, 0))
        before = None
        while before != self._rules:
            before, self._links = dict(self._rules), set()
            for name in reversed(rules):
                self._rules[name] = self._ends(rules[name])
        for last, first in self._links:
            for index in members(last):
                self.followers[index] |= first

    def rivals(self, tying: Callable[[int, int], int]) -> list[int]:
        """For each place, the set of places that the lexer may try at the same time.

        `tying` gives those of a set of places that match a common text with one place.
        After such a text, the lexer tries the followers of both.
        """
        rivals = [1 << index for index in range(len(self.places))]
        paired, after = [0] * len(rivals), functools.cache(self._after)
        # The places in each key are tried along with those in its value.
        together = {
            group: group for group in (self._rules["start"][1], *self.followers)
        }
        while together:
            for group, others in together.items():
                for index in members(group):
                    rivals[index] |= others
            together = {}
            for index, group in enumerate(self.followers):
                new, paired[index] = rivals[index] & ~paired[index], rivals[index]
                if new and (more := after(tying(index, new))) & ~group:
                    together[group] = together.get(group, 0) | more
        return rivals

    def _after(self, places: int) -> int:
        """The places that can follow any of these."""
        found = 0
        for index in members(places):
            found |= self.followers[index]
        return found

    def _ends(self, node: Node) -> _Ends:
        """The node's `_Ends`. Notes in `_links` which places follow which inside it."""
        if node in self._known:
            return self._known[node]
        if isinstance(node, Ref):
            return self._rules[node.name]
        parts = [self._ends(child) for child in children(node)]
        if isinstance(node, Repeat):
            is_empty, first, last = parts[0]
            if node.most != 1:
                self._links.add((last, first))
            return is_empty or node.least == 0, first, last
        is_empty, first, last = not isinstance(node, Alt), 0, 0
        for part_is_empty, part_first, part_last in parts:
            if isinstance(node, Alt):
                first, last = first | part_first, last | part_last
                is_empty |= part_is_empty
            else:
                self._links.add((last, part_first))
                first |= part_first if is_empty else 0
                last = part_last | (last if part_is_empty else 0)
                is_empty &= part_is_empty
        return is_empty, first, last
