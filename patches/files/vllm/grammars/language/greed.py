# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps llguidance's greedy lexer from changing a grammar's language.

That lexer reads on for as long as any expected lexeme could, and never goes back. So
`/.+/ "</note>"` would not end, and `"a" "bc" | "ab" "d"` would lose "abc". A lexeme
that can swallow what should follow is split until none can. At worst, single characters
are left, which is exact but slow.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from .automata import Automaton, Letters, after_a_match, shortest_matches
from .merging import merged, with_loops
from .neighbours import Neighbours, Place, members, regex_of
from .nodes import (
    Alt,
    Both,
    Chars,
    Lexeme,
    Node,
    Opaque,
    Rules,
    Seq,
    Text,
    children,
    descendants,
    lexeme,
    rewriter,
    seq,
    with_children,
)


@dataclass(frozen=True)
class Spacing:
    """Describes a lexeme that is a terminal after any text that its grammar ignores."""

    terminal: Node
    separators: Chars
    """Each of these may stand alone before the terminal."""


def for_a_greedy_lexer(rules: Rules, spacings: Mapping[Node, Spacing]) -> Rules:
    """The rules, in lexemes that the lexer reads right, and without `Opaque`.

    Terminals that would run together are left so, if ignored text can part them.
    Raises `ValueError` if a lexeme that cannot be split is in the way.
    """
    rules = with_loops(rules)
    if not spacings:
        rules = merged(rules)
    elif _Conflicts(rules, spacings).greedy:
        whole = merged(rules)
        is_done = isinstance(whole["start"], Lexeme)
        rules = whole if is_done or not _Conflicts(whole, spacings).greedy else rules
    peeled: set[Node] = set()
    while not isinstance(rules["start"], Lexeme):
        conflicts = _Conflicts(rules, spacings)
        if not conflicts.greedy:
            break
        change: dict[Node, Node] = {
            place: _ended_early(place) if is_before_json else _split(place, peeled)
            for place, is_before_json in conflicts.greedy.items()
        }
        rules = _replaced(rules, change)
    inside = descendants(*rules.values(), into_lexemes=False)
    return _replaced(rules, {n: n.item for n in inside if isinstance(n, Opaque)})


def _replaced(rules: Rules, change: Mapping[Node, Node]) -> Rules:
    rewrite = rewriter(lambda n: change.get(n, n if isinstance(n, Lexeme) else None))
    return {name: rewrite(body) for name, body in rules.items()}


class _Conflicts:
    """Finds the lexemes that could swallow text which belongs to the next one."""

    def __init__(self, rules: Rules, spacings: Mapping[Node, Spacing]) -> None:
        self._neighbours = Neighbours(rules)
        self._places = places = self._neighbours.places
        self._regexes = list(map(regex_of, places))
        self._spacings = [spacings.get(regex) for regex in self._regexes]
        extras = [s.separators for s in self._spacings if s]
        self._letters = Letters([*self._regexes, *extras])
        self._automaton = functools.cache(lambda r: Automaton(r, self._letters))
        self._compare = functools.cache(self._compare_anew)

        self.greedy: dict[Place, bool] = {}
        """The places that swallow, and whether each has only `%json` after it."""
        for index, rivals in enumerate(self._neighbours.rivals(self._can_tie)):
            self._look_after(index, rivals)

    def _look_after(self, index: int, rivals: int) -> None:
        """Adds to `greedy` the rivals that could read on where this place ends."""
        regex = self._regexes[index]
        swallowed = {
            rival: bits
            for rival in members(rivals)
            if (bits := self._compare(regex, self._regexes[rival])[1])
        }
        if not swallowed:
            return
        by_any = functools.reduce(int.__or__, swallowed.values())
        followers = list(members(self._neighbours.followers[index]))
        for follower in followers:
            first = self._first(self._regexes[follower])
            spacing = self._spacings[follower]
            if spacing and self._letters.bits(spacing.separators) & ~by_any:
                continue
            for rival, bits in swallowed.items():
                is_own = self._regexes[rival] is regex
                if not bits & first or (
                    is_own and spacing and self._absorbs(regex, spacing, first & bits)
                ):
                    continue
                self.greedy[self._places[rival]] = (
                    rival == index
                    and all(isinstance(self._places[f], Opaque) for f in followers)
                    and _ends_with_text(regex)
                )

    def _absorbs(self, regex: Node, spacing: Spacing, swallowed: int) -> bool:
        """Whether it swallows only ignored text, and still matches with that."""
        if swallowed & self._first(spacing.terminal):
            return False
        automaton = self._automaton(regex)
        return all(
            None in then
            for state in automaton.states()
            if None in state
            for bits, then in automaton.steps(state)
            if bits & swallowed
        )

    def _can_tie(self, one: int, other: int) -> bool:
        if all(isinstance(self._places[i], Opaque) for i in (one, other)):
            return True
        return self._compare(self._regexes[one], self._regexes[other])[0]

    def _first(self, regex: Node) -> int:
        automaton = self._automaton(regex)
        return automaton.next_bits(automaton.start)

    def _compare_anew(self, ended: Node, rival: Node) -> tuple[bool, int]:
        """`after_a_match` for two regexes, without the cache."""
        return after_a_match(self._automaton(ended), self._automaton(rival))


def _ends_with_text(regex: Node) -> bool:
    while isinstance(regex, Seq) and regex.items:
        regex = regex.items[-1]
    return isinstance(regex, Text)


def _ended_early(place: Place) -> Node:
    """A lexeme for the place's shortest matches.

    Free text before a schema must end at its first delimiter. Otherwise the schema's
    JSON could count as more free text, and would not be enforced.
    """
    if isinstance(place, Opaque):
        raise _unsplittable()
    return lexeme(shortest_matches(place.item))


def _split(place: Place, peeled: set[Node]) -> Node:
    """The lexeme as a rule over its parts. A `Seq` first loses only its last one."""
    if isinstance(place, Opaque) or isinstance(regex := place.item, Both):
        raise _unsplittable()
    if isinstance(regex, Text):
        return seq(*(Lexeme(Text(char)) for char in regex.text))
    if isinstance(regex, Seq) and len(regex.items) > 2 and regex not in peeled:
        peeled.add(rest := seq(*regex.items[:-1]))
        return seq(lexeme(rest), lexeme(regex.items[-1]))
    assert isinstance(regex, Seq | Alt) or children(regex), (
        "A character cannot swallow."
    )
    return with_children(regex, tuple(map(lexeme, children(regex))))


def _unsplittable() -> ValueError:
    return ValueError(
        "a %json value, or a regex with look-ahead, could run into the text after it. "
        "Put a character between them that it cannot contain"
    )
