# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps llguidance's greedy lexer from changing a grammar's language.

That lexer reads on for as long as any expected lexeme could, and never goes back. So
`/.+/ "</note>"` would not end, and `"a" "bc" | "ab" "d"` would lose "abc". A lexeme
that can swallow what should follow is split until none can. At worst, single characters
are left, which is exact but slow.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from .automata import (
    Automaton,
    Letters,
    after_a_match,
    cut_after_a_word,
    first_chars,
    shortest_matches,
)
from .characters import union
from .merging import merged, with_loops
from .neighbours import Neighbours, Place, members, regex_of
from .nodes import (
    EMPTY,
    Alt,
    Both,
    Chars,
    Lexeme,
    Node,
    Opaque,
    Repeat,
    Rules,
    Seq,
    Text,
    alt,
    children,
    descendants,
    lexeme,
    rewriter,
    seq,
    with_children,
)

_MOST_CUTS = 3
"""For one terminal. Whitespace that is not ignored could make words without end."""


@dataclass(frozen=True)
class Spacing:
    """Describes a lexeme that is a terminal after any text that its grammar ignores."""

    terminal: Node
    separators: Chars
    """Each of these may stand alone before the terminal."""
    spaced: Callable[[Node], Node]
    """Gives the part of a rule for another terminal, after the same ignored text."""


def for_a_greedy_lexer(rules: Rules, spacings: Mapping[Node, Spacing]) -> Rules:
    """The rules, in lexemes that the lexer reads right, and without `Opaque`.

    Terminals that would run together are left so, if ignored text can part them.
    Raises `ValueError` if a lexeme that cannot be split is in the way.
    """
    rules = with_loops(rules)
    regexes = _Regexes(rules, spacings)
    if not spacings:
        rules = _without_conflicts(merged(rules), regexes)
    elif any(_conflicts(rules, regexes)):
        whole = merged(rules)
        is_done = not any(_conflicts(whole, regexes))
        rules = whole if is_done else _without_conflicts(rules, regexes)
    inside = descendants(*rules.values(), into_lexemes=False)
    return _replaced(rules, {n: n.item for n in inside if isinstance(n, Opaque)})


def _without_conflicts(rules: Rules, regexes: "_Regexes") -> Rules:
    """The rules, with lexemes split until none can swallow."""
    peeled: set[Node] = set()
    words = _Words(regexes.spacings)
    while greedy := dict(_conflicts(rules, regexes)):
        change: dict[Node, Node] = {
            place: _ended_early(place)
            if is_before_json
            else words.cut(place) or _split(place, peeled)
            for place, is_before_json in greedy.items()
        }
        rules = _replaced(rules, change)
    return rules


def _replaced(rules: Rules, change: Mapping[Node, Node]) -> Rules:
    rewrite = rewriter(lambda n: change.get(n, n if isinstance(n, Lexeme) else None))
    return {name: rewrite(body) for name, body in rules.items()}


def _conflicts(rules: Rules, regexes: "_Regexes") -> Iterator[tuple[Place, bool]]:
    """Each place that could swallow text which belongs to the next one.

    It comes with whether it is followed only by `%json`, and may come several times.
    """
    if not isinstance(rules["start"], Lexeme):
        yield from _Conflicts(rules, regexes).greedy()


class _Regexes:
    """Remembers what is known of a grammar's regexes, as its lexemes change."""

    def __init__(self, rules: Rules, spacings: Mapping[Node, Spacing]) -> None:
        self.spacings = spacings
        inside = descendants(*rules.values(), into_lexemes=False)
        self._regexes = [regex_of(node) for node in inside if isinstance(node, Place)]
        self._automaton = functools.cache(self._new_automaton)
        self._leaves: dict[object, Node] = {}
        self.compare = functools.cache(self._compare)

    @functools.cached_property
    def letters(self) -> Letters:
        return Letters(
            [*self._regexes, *(s.separators for s in self.spacings.values())]
        )

    def first_alike(self, regex: Node) -> Node:
        """The regex, or an earlier one with the same text or characters."""
        if regex in self.spacings or not isinstance(regex, Text | Chars):
            return regex
        key = regex.text if isinstance(regex, Text) else regex.ranges
        return self._leaves.setdefault(key, regex)

    def first(self, regex: Node) -> int:
        """The bits of the characters with which the regex can begin."""
        automaton = self._automaton(regex)
        return automaton.next_bits(automaton.start)

    def absorbs(self, regex: Node, spacing: Spacing, swallowed: int) -> bool:
        """Whether it swallows only ignored text, and still matches with that."""
        if swallowed & self.first(spacing.terminal):
            return False
        automaton = self._automaton(regex)
        return all(
            then.can_end
            for state in automaton.states()
            if state.can_end
            for bits, then in automaton.steps(state)
            if bits & swallowed
        )

    def _new_automaton(self, regex: Node) -> Automaton:
        automaton = Automaton(regex, self.letters)
        if regex in self.spacings:  # Each comparison walks all of its ignored text.
            automaton.shrink()
        return automaton

    def _compare(self, ended: Node, rival: Node) -> tuple[bool, int]:
        """`after_a_match` for two regexes."""
        return after_a_match(self._automaton(ended), self._automaton(rival))


class _Conflicts:
    """Compares the places of some rules. A set of places is as in `Neighbours`."""

    def __init__(self, rules: Rules, known: _Regexes) -> None:
        self._neighbours, self._known = Neighbours(rules), known
        self._places = places = self._neighbours.places
        self._regexes = [known.first_alike(regex_of(place)) for place in places]
        self._opaque = sum(
            1 << i for i, p in enumerate(places) if isinstance(p, Opaque)
        )
        self._with_regex: defaultdict[Node, int] = defaultdict(int)
        for index, regex in enumerate(self._regexes):
            self._with_regex[regex] |= 1 << index
        self._with_first: defaultdict[int, int] = defaultdict(int)
        for regex, bits in self._with_regex.items():
            self._with_first[known.first(regex)] |= bits
        self._by_regex = functools.cache(self._by_regex_anew)
        self._beginning = functools.cache(self._beginning_anew)

    def greedy(self) -> Iterator[tuple[Place, bool]]:
        """The rivals that could read on where a place ends, as in `_conflicts`."""
        for index, rivals in self._rivals():
            regex, followers = self._regexes[index], self._neighbours.followers[index]
            rivals &= self._beginning(self._known.first(regex))
            swallowed = {
                rival: bits
                for rival in self._by_regex(rivals)
                if (bits := self._known.compare(regex, rival)[1])
            }
            for rival in self._swallowing(regex, swallowed, followers):
                for other in members(rivals & self._with_regex[rival]):
                    is_before_json = other == index and not followers & ~self._opaque
                    yield self._places[other], is_before_json and _ends_with_text(regex)

    def _rivals(self) -> Iterator[tuple[int, int]]:
        """Each place's index with its rivals, after a quick round of itself alone."""
        yield from ((index, 1 << index) for index in range(len(self._places)))
        yield from enumerate(self._neighbours.rivals(self._tying))

    def _swallowing(
        self, regex: Node, swallowed: dict[Node, int], followers: int
    ) -> list[Node]:
        """The rivals whose `swallowed` characters may begin one of the followers."""
        if not swallowed:
            return []
        known, by_any = self._known, functools.reduce(int.__or__, swallowed.values())
        starts = {
            (known.first(follower), spacing)
            for follower in self._by_regex(followers)
            if not (spacing := known.spacings.get(follower))
            or not known.letters.bits(spacing.separators) & ~by_any
        }
        found = [
            rival
            for rival, bits in swallowed.items()
            if any(
                not (rival is regex and spacing)
                or not known.absorbs(regex, spacing, first & bits)
                for first, spacing in starts
                if first & bits
            )
        ]
        # Once those that swallow ignored text are split, it may part the others.
        gaps = {spacing.separators for _, spacing in starts if spacing}
        return [
            rival
            for rival in found
            if any(swallowed[rival] & known.letters.bits(gap) for gap in gaps)
        ] or found

    def _tying(self, index: int, others: int) -> int:
        """Those of the other places that match a common text with this one."""
        regex = self._regexes[index]
        found = self._opaque if self._opaque >> index & 1 else 0
        alike = self._beginning(self._known.first(regex))
        for other in self._by_regex(others & alike & ~found):
            if self._known.compare(regex, other)[0]:
                found |= self._with_regex[other]
        return found & others

    def _beginning_anew(self, chars: int) -> int:
        """The places that can begin with one of these characters."""
        return sum(
            places for first, places in self._with_first.items() if first & chars
        )

    def _by_regex_anew(self, places: int) -> list[Node]:
        """The regexes of these places, each once."""
        found = []
        while places:
            found.append(regex := self._regexes[places.bit_length() - 1])
            places &= ~self._with_regex[regex]
        return found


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


class _Words:
    """Cuts terminals such as "ORDER BY" into words, where a grammar ignores spaces.

    Each word keeps the spaces before it. `_split` would take those off, and then every
    terminal that may stand beside this one would have to be split too.
    """

    def __init__(self, spacings: Mapping[Node, Spacing]) -> None:
        self._spacings = spacings
        self._spaces = union(*(each.separators.ranges for each in spacings.values()))
        self._cuts_left: dict[Node, int] = {}

    def cut(self, place: Place) -> Node | None:
        """The lexeme as a rule over its first word and the rest, or else None."""
        regex = regex_of(place)
        spacing = self._spacings.get(regex)
        left = _MOST_CUTS if spacing else self._cuts_left.get(regex, 0)
        terminal = spacing.terminal if spacing else regex
        if not left or not _has_fixed_words(terminal):
            return None
        parts = cut_after_a_word(terminal, self._spaces)
        if all(rest is EMPTY for _, rest in parts):
            return None
        self._cuts_left |= {rest: left - 1 for _, rest in parts}
        as_a_part = spacing.spaced if spacing else lexeme
        return alt(seq(as_a_part(word), lexeme(rest)) for word, rest in parts)


def _has_fixed_words(regex: Node) -> bool:
    """Whether the regex repeats only whitespace. Free text would have too many cuts."""
    inside = list(descendants(regex))
    loops = [node for node in inside if isinstance(node, Repeat) and node.most != 1]
    return not any(isinstance(node, Both) for node in inside) and all(
        chr(code).isspace() for span in first_chars(alt(loops)) for code in span
    )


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
