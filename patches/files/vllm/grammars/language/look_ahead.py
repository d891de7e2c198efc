# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Writes a regex that has look-ahead as one that has none, by way of an automaton.

Each way for a match to go on carries the look-aheads that it has passed and that the
text has not yet decided. Each of those is a state of the same automaton.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from .automata import Letters, Paths, Thread, choices, join_paths, minimal, parted
from .characters import Ranges
from .nodes import (
    ANY_CHAR,
    ANY_TEXT,
    EMPTY,
    Both,
    Chars,
    Node,
    Text,
    chars,
    children,
    descendants,
    is_nullable,
)


@dataclass(eq=False, slots=True)
class Assertion(Node):
    """A condition on a position in the text. It matches no characters itself."""


@dataclass(eq=False, slots=True)
class End(Assertion):
    rest: Node
    """What may still follow. For Python's `$`, that is one line end."""


@dataclass(eq=False, slots=True)
class Ahead(Assertion):
    rest: Node
    """A regex that all the remaining text must match if `is_wanted`, or else miss."""
    is_wanted: bool


_Conditions = frozenset[tuple["_State", bool]]
"""States from which the remaining text must match, or with False must not."""
_Way = tuple[Thread, _Conditions]
_State = tuple[_Way, ...]
"""The ways that are alive, in the order in which Python's `re` would try them."""

_NONE: _Conditions = frozenset()
_MOST_STATES = 500
_MOST_NODES, _MOST_NODES_IN_A_TERMINAL = 100_000, 3000
"""With shared parts written out. A terminal is yet to be compared with the others."""


def looks_only_ahead(regex: Node) -> bool:
    """Whether none of the regex's assertions depends on the text before it."""
    found = (node for node in _parts(regex) if isinstance(node, Assertion))
    return all(isinstance(node, Ahead | End) for node in found)


def without_look_ahead(regex: Node) -> Node:
    """A regex without assertions that matches the same whole texts.

    The regex must look only ahead, and may have a `Both` only as its end. Raises
    `ValueError` if it is too intricate.
    """
    return _Automaton(regex, is_ordered=False).as_regex(_MOST_NODES)


def as_a_terminal(regex: Node) -> tuple[Node, Ranges]:
    """A regex for the texts that `re.match` takes whole, and what must not follow them.

    With one of those characters after a text, a look-ahead might turn out otherwise.
    The regex must look only ahead. Raises `ValueError` if it is too intricate.
    """
    automaton = _Automaton(regex, is_ordered=True)
    # Lark refuses a terminal that can be empty, so its way of matching is no guide.
    if is_nullable(found := automaton.as_regex(_MOST_NODES_IN_A_TERMINAL)):
        automaton = _Automaton(regex, is_ordered=False)
        found = automaton.as_regex(_MOST_NODES_IN_A_TERMINAL)
    return found, automaton.deciding_chars()


class _Automaton:
    """A regex's states. If `is_ordered`, a match ends later ways, as in `re.match`."""

    def __init__(self, regex: Node, is_ordered: bool) -> None:
        self._letters = Letters([ANY_CHAR, *_parts(regex)])
        self._steps: dict[tuple[_State, int], _State] = {}
        self._sets: dict[_State, set[int]] = {}
        order = _ordered if is_ordered else lambda state: state
        self._states = [order(self._start(regex))]
        self._moves: list[dict[int, int]] = []
        """For each state, the bits of the characters that lead to each next one."""
        numbers = {self._states[0]: 0}
        for state in self._states:
            moves: dict[int, int] = defaultdict(int)
            self._moves.append(moves)
            for bits in parted(self._sets_in(state)):
                if (then := order(self._step(state, bits))) and then not in numbers:
                    numbers[then] = len(numbers)
                    self._states.append(then)
                if then:
                    moves[numbers[then]] |= bits
            if len(numbers) > _MOST_STATES:
                raise _too_intricate()

    def as_regex(self, most_nodes: int) -> Node:
        """The regex of the matches. Raises `ValueError` if it is too large."""
        ends = list(map(_can_end, self._states))
        paths: Paths = {"begin": {0: EMPTY}}
        for number, moves in minimal(self._moves, ends).items():
            paths[number] = {
                then: chars(self._letters.ranges(bits)) for then, bits in moves.items()
            }
            if ends[number]:
                paths[number]["end"] = EMPTY
        size: Callable[[Node], int]
        size = functools.cache(lambda node: 1 + sum(map(size, children(node))))
        if size(regex := join_paths(paths)) > most_nodes:
            raise _too_intricate()
        return regex

    def deciding_chars(self) -> Ranges:
        """The characters before which a match may fare otherwise than at the end."""
        found = 0
        for state in self._states:
            complete = [conditions for thread, conditions in state if thread is None]
            rest = sum(map(_any_text, complete), ())
            as_at_the_end = _ALWAYS if _can_end(state) else ()
            for bits in parted(self._sets_in(rest)):
                found |= bits if self._step(rest, bits) != as_at_the_end else 0
        return self._letters.ranges(found)

    def _sets_in(self, state: _State) -> set[int]:
        """The bits of each set of characters that the state tests next."""
        if state not in self._sets:
            self._sets[state] = {self._letters.move(t)[0] for t, _ in state if t}.union(
                *(self._sets_in(s) for _, conditions in state for s, _ in conditions)
            )
        return self._sets[state]

    def _step(self, state: _State, bits: int) -> _State:
        """The state after any of these characters, which it must treat alike."""
        if (state, bits) not in self._steps:
            ways = []
            for thread, conditions in state:
                if thread and (move := self._letters.move(thread))[0] & bits:
                    moved = [(self._step(s, bits), wanted) for s, wanted in conditions]
                    ways += _provided(move[1], moved)
            self._steps[state, bits] = self._settle(ways)
        return self._steps[state, bits]

    def _start(self, regex: Node) -> _State:
        return self._settle([((regex, 0, None), _NONE)])

    def _settle(self, ways: list[_Way]) -> _State:
        """The state in which each way has come to its next character or its end."""
        found: list[_Way] = []
        seen, waiting = set[_Way](), ways[::-1]
        while waiting:
            thread, conditions = way = waiting.pop()
            if way in seen or (thread, _NONE) in seen:
                continue
            seen.add(way)
            if thread is None or isinstance(thread[0], Chars | Text):
                found.append(way)
            elif thread[0] is ANY_TEXT and not conditions and not thread[2]:
                return _ALWAYS
            else:
                new = [(self._start(r), wanted) for r, wanted in _demands(thread[0])]
                is_here = isinstance(thread[0], Assertion)
                for then in reversed([thread[2]] if is_here else choices(*thread)):
                    waiting += _provided(then, [*conditions, *new])
        return tuple(found)


def _too_intricate() -> ValueError:
    return ValueError(
        "its look-ahead combines with the rest into too many cases. Use * for a large "
        "count, or look ahead for fewer and shorter texts"
    )


def _any_text(conditions: _Conditions) -> _State:
    """The state from which every text matches that meets the conditions."""
    return ((ANY_CHAR, 0, (ANY_TEXT, 0, None)), conditions), (None, conditions)


_ALWAYS = _any_text(_NONE)


def _parts(regex: Node) -> Iterator[Node]:
    """All nodes of the regex, with those inside its assertions."""
    for node in descendants(regex):
        yield node
        if isinstance(node, Ahead | End):
            yield from _parts(node.rest)


def _demands(node: Node) -> list[tuple[Node, bool]]:
    """The regexes that the text from this node on must match, or with False miss."""
    if isinstance(node, Both):
        return [(r, True) for r in node.items[1:]] + [(r, False) for r in node.without]
    if isinstance(node, Ahead):
        return [(node.rest, node.is_wanted)]
    return [(node.rest, True)] if isinstance(node, End) else []


def _provided(thread: Thread, conditions: Iterable[tuple[_State, bool]]) -> list[_Way]:
    """The thread's way with the undecided conditions. None if one has failed."""
    undecided = []
    for state, is_wanted in conditions:
        if state and state != _ALWAYS:
            undecided.append((state, is_wanted))
        elif bool(state) != is_wanted:
            return []
    return [(thread, frozenset(undecided))]


def _ordered(state: _State) -> _State:
    """The state in which a way goes on only if no earlier one's match holds."""
    found: list[_Way] = []
    complete: list[_Conditions] = []
    for thread, conditions in state:
        earlier = [(_any_text(each - conditions), False) for each in complete]
        found += _provided(thread, [*conditions, *earlier])
        if thread is None:
            complete.append(conditions)
    return tuple(found)


def _can_end(state: _State) -> bool:
    """Whether the text matches if it ends in this state."""
    return any(
        thread is None and all(_can_end(s) == wanted for s, wanted in conditions)
        for thread, conditions in state
    )
