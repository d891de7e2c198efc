# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Answers questions about regexes, such as whether two overlap, with small automata.

llguidance has no call for these. They are asked only while compiling, never for a mask.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from operator import itemgetter
from typing import Literal, Optional

from .characters import Ranges, ranges_of, union
from .nodes import (
    EMPTY,
    NOTHING,
    Alt,
    Both,
    Chars,
    Node,
    Repeat,
    Seq,
    Text,
    alt,
    chars,
    descendants,
    repeat,
    seq,
    text,
)

Thread = Optional[tuple[Node, int, "Thread"]]  # noqa: UP045
"""One way for a match to go on, or None for a match that is complete.

It holds a node, how much of that node is matched, and the thread that follows.
"""

Paths = dict[object, dict[object, Node]]
"""For each state, the states that it leads to, each with the regex on the way."""

_MOST_EXACT_REPEATS = 32
_MOST_PAIRS = 20_000
_MOST_THREADS_IN_PAIRS = 200_000
_MOST_STATES_TO_REWRITE = 300
_MOST_STATES_TO_SEARCH = 40


class Letters:
    """Turns the sets of characters in some regexes into the bits of an int, and back.

    A bit stands for a range of characters that all of the regexes treat alike.
    """

    def __init__(self, regexes: Iterable[Node]) -> None:
        ranges: list[tuple[int, int]] = []
        for node in descendants(*regexes):
            if isinstance(node, Chars):
                ranges += node.ranges
            elif isinstance(node, Text):
                ranges += ((ord(char), ord(char)) for char in set(node.text))
        self._edges = sorted({edge for a, b in ranges for edge in (a, b + 1)})
        self._known: dict[Chars | str, int] = {}

    def bits(self, part: Chars | str) -> int:
        """The bits of a set, or of one character."""
        if part not in self._known:
            ranges = ranges_of(part) if isinstance(part, str) else part.ranges
            self._known[part] = sum(
                (1 << bisect_left(self._edges, high + 1))
                - (1 << bisect_left(self._edges, low))
                for low, high in ranges
            )
        return self._known[part]

    def move(self, thread: tuple[Node, int, Thread]) -> tuple[int, Thread]:
        """The bits of the thread's next character, and the thread after it."""
        node, done, rest = thread
        if isinstance(node, Chars):
            return self.bits(node), rest
        assert isinstance(node, Text)
        then = (node, done + 1, rest) if done + 1 < len(node.text) else rest
        return self.bits(node.text[done]), then

    def ranges(self, bits: int) -> Ranges:
        """The characters that the bits stand for."""
        places = (i for i in range(len(self._edges) - 1) if bits >> i & 1)
        return union((self._edges[i], self._edges[i + 1] - 1) for i in places)


@dataclass(eq=False, slots=True)
class State:
    """A state of one automaton, which makes each only once."""

    threads: tuple[Thread, ...]
    """Those that are alive, in the order in which Python's `re` would try them."""
    can_end: bool
    steps: "list[tuple[int, State]] | None" = None
    next_bits: int = 0


_DEAD = State((), False, [])


class Automaton:
    """A regex's states, made as they are visited. A `Both` counts as its first item.

    Unless `is_exact`, a large count of repeats counts as no limit. `stop` says which
    threads a complete match ends: "later" ones, as in `re.match`, or "all".
    `has_stopped` then tells whether that has ended any.
    """

    def __init__(
        self,
        regex: Node,
        letters: Letters,
        is_exact: bool = False,
        stop: Literal["later", "all"] | None = None,
    ) -> None:
        self._letters, self._is_exact, self._stop = letters, is_exact, stop
        self._states: dict[object, State] = {}
        self._settled: dict[tuple[Thread, ...], State] = {}
        self.has_stopped = False
        self.start = self._settle(((regex, 0, None),))

    def steps(self, state: State) -> list[tuple[int, State]]:
        """Each set of characters that can follow, with the state that it leads to."""
        if state.steps is None:
            moves = [self._letters.move(thread) for thread in state.threads if thread]
            bits_to: defaultdict[State, int] = defaultdict(int)
            for group in parted(bits for bits, _ in moves):
                threads = tuple([then for bits, then in moves if bits & group])
                if (then := self._settled.get(threads)) is None:
                    then = self._settled[threads] = self._settle(threads)
                bits_to[then] |= group
            state.steps = [(bits, then) for then, bits in bits_to.items()]
            state.next_bits = sum(bits_to.values())
        return state.steps

    def next_bits(self, state: State) -> int:
        """The bits of all characters that can follow in this state."""
        self.steps(state)
        return state.next_bits

    def states(self, most: int = _MOST_PAIRS) -> list[State]:
        """All states, the start first. Raises `ValueError` if there are too many."""
        if (found := self._states_within(most)) is None:
            raise ValueError(
                "it is too intricate to tell where its match ends. Avoid lazy repeats, "
                "and put longer alternatives first"
            )
        return found

    def shrink(self) -> None:
        """Joins the states that match alike, unless there are very many states."""
        if (states := self._states_within(_MOST_STATES_TO_REWRITE)) is None:
            return
        numbers = {state: number for number, state in enumerate(states)}
        moves = [{numbers[then]: bits for bits, then in self.steps(s)} for s in states]
        for number, onward in minimal(moves, [s.can_end for s in states]).items():
            states[number].steps = [(bits, states[n]) for n, bits in onward.items()]

    def _states_within(self, most: int) -> list[State] | None:
        found, seen = [self.start], {self.start}
        for state in found:
            for _, then in self.steps(state):
                if then not in seen:
                    seen.add(then)
                    found.append(then)
            if len(found) > most:
                return None
        return found

    def _settle(self, threads: tuple[Thread, ...]) -> State:
        """The state in which each thread has come to its next character or its end."""
        found: list[Thread] = []
        seen, waiting = set(), list(reversed(threads))
        while waiting:
            if (thread := waiting.pop()) in seen:
                continue
            seen.add(thread)
            if thread is None or isinstance(thread[0], Chars | Text):
                found.append(thread)
            else:
                waiting += reversed(choices(*thread, self._is_exact))
        if self._stop and None in seen:
            kept = found[: found.index(None)] if self._stop == "later" else []
            self.has_stopped |= len(kept) + 1 < len(found)
            found = [*kept, None]
        key = tuple(found) if self._stop == "later" else frozenset(found)
        return self._states.setdefault(key, State(tuple(found), None in seen))


def choices(node: Node, done: int, rest: Thread, is_exact: bool = True) -> list[Thread]:
    """The threads that a node leads to without a character, in `re`'s order."""
    if isinstance(node, Seq):
        if done == len(node.items):
            return [rest]
        is_last = done + 1 == len(node.items)
        return [(node.items[done], 0, rest if is_last else (node, done + 1, rest))]
    if isinstance(node, Alt):
        return [(item, 0, rest) for item in node.items]
    if isinstance(node, Both):
        return [(node.items[0], 0, rest)]
    assert isinstance(node, Repeat)
    least, most = node.least, node.most
    if not is_exact and max(least, most or 0) > _MOST_EXACT_REPEATS:
        least, most = min(least, 1), None
    count = min(done + 1, least) if most is None else done + 1
    again: Thread = (node.item, 0, rest if count == most else (node, count, rest))
    if done < least:
        return [again]
    if done == most:
        return [rest]
    return [rest, again] if node.is_lazy else [again, rest]


def parted(sets: Iterable[int]) -> list[int]:
    """The bits of all the sets, in groups that each set has whole or not at all."""
    groups: list[int] = []
    for bits in set(sets):
        fresh = bits & ~sum(groups)
        halves = [half for g in groups for half in (g & bits, g & ~bits)]
        groups = [group for group in (*halves, fresh) if group]
    return groups


def minimal(moves: list[dict[int, int]], ends: list[bool]) -> dict[int, dict[int, int]]:
    """The moves, with the first of the states that match alike standing for all.

    For each state, `moves` has the bits that lead to each next one, by its index, and
    `ends` says whether a match can end there.
    """
    first_of = [0] * len(moves)
    while True:
        found: dict[int, dict[int, int]] = {}
        alike: dict[object, int] = {}
        before = list(first_of)
        for number, onward in enumerate(moves):
            joined: dict[int, int] = defaultdict(int)
            for then, bits in onward.items():
                joined[before[then]] |= bits
            key = (ends[number], frozenset(joined.items()))
            first_of[number] = alike.setdefault(key, number)
            found.setdefault(first_of[number], joined)
        if first_of == before:
            return found


def after_a_match(first: Automaton, second: Automaton) -> tuple[bool, int]:
    """Whether both match some text, and the characters with which `second` goes on.

    The characters are bits: those that `second` could take after a text that `first`
    matches. The empty text does not count. If the search grows too large, the result is
    True and all characters.
    """
    has_common_text, going_on, num_threads = False, 0, 0
    seen, waiting = set(), [(first.start, second.start)]
    while waiting:
        ours, theirs = waiting.pop()
        for our_bits, our_next in first.steps(ours):
            for their_bits, their_next in second.steps(theirs):
                if not our_bits & their_bits or (our_next, their_next) in seen:
                    continue
                seen.add((our_next, their_next))
                waiting.append((our_next, their_next))
                num_threads += len(their_next.threads)
                if our_next.can_end:
                    has_common_text |= their_next.can_end
                    going_on |= second.next_bits(their_next)
        if len(seen) > _MOST_PAIRS or num_threads > _MOST_THREADS_IN_PAIRS:
            return True, -1
    return has_common_text, going_on


def has_a_match(regex: Both) -> bool | None:
    """Whether some text matches, or None if a short search cannot tell."""
    parts = (*regex.items, *regex.without)
    if any(isinstance(node, Both) for node in descendants(*parts)):
        return None
    letters = Letters(parts)
    automata = [Automaton(part, letters, is_exact=True) for part in parts]
    waiting = [tuple(automaton.start for automaton in automata)]
    seen, num_wanted = set(waiting), len(regex.items)
    while waiting and len(seen) < _MOST_STATES_TO_SEARCH:
        states = waiting.pop()
        if all(state.can_end == (i < num_wanted) for i, state in enumerate(states)):
            return True
        ways: list[tuple[int, tuple[State, ...]]] = [(-1, ())]
        for i, (automaton, state) in enumerate(zip(automata, states, strict=True)):
            steps = automaton.steps(state)
            if i >= num_wanted:  # A text may also fail a `without` at this character.
                steps = [*steps, (~automaton.next_bits(state), _DEAD)]
            ways = [(a & b, (*way, to)) for a, way in ways for b, to in steps if a & b]
        waiting += (new := [way for _, way in ways if way not in seen])
        seen.update(new)
    return None if waiting else False


def as_re_match_reads(regex: Node) -> Node:
    """A regex for the texts of which `re.match` would take every character.

    So `a|ab` loses "ab", and `a+?` loses "aa". Raises `ValueError` if the regex is too
    intricate.
    """
    parts = regex.items if isinstance(regex, Alt) else (regex,)
    lengths = [len(part.text) for part in parts if isinstance(part, Text)]
    if len(lengths) == len(parts) and lengths == sorted(lengths, reverse=True):
        return regex
    letters = Letters([regex])
    rough = Automaton(regex, letters, stop="later")
    rough.states()
    if not rough.has_stopped:
        return regex
    return _as_regex(Automaton(regex, letters, True, stop="later"), letters)


def shortest_matches(regex: Node) -> Node:
    """A regex for the matches that do not begin with a shorter match.

    Raises `ValueError` if the regex is too intricate.
    """
    letters = Letters([regex])
    return _as_regex(Automaton(regex, letters, True, stop="all"), letters)


def first_chars(regex: Node) -> Ranges:
    """The characters with which a match can begin."""
    automaton = Automaton(regex, letters := Letters([regex]))
    return letters.ranges(automaton.next_bits(automaton.start))


def not_starting_with(regex: Node, banned: Ranges) -> Node:
    """A regex for the matches that are not empty and begin with no banned character."""
    excluded = Chars(banned)
    letters = Letters([regex, excluded])
    automaton = Automaton(regex, letters, True)
    allowed = ~letters.bits(excluded)
    first = automaton.next_bits(automaton.start)
    if not automaton.start.can_end and not first & ~allowed:
        return regex
    steps = automaton.steps(automaton.start)
    return _after(((bits & allowed, state) for bits, state in steps), letters)


def cut_after_a_word(regex: Node, spaces: Ranges) -> list[tuple[Node, Node]]:
    """The regex as alternatives, each cut in two at the first space after a word.

    The second part is `EMPTY` for the matches that have none. The list is empty if the
    regex is too intricate.
    """
    letters = Letters([regex, space := Chars(spaces)])
    automaton, space_bits = Automaton(regex, letters, True), letters.bits(space)
    waiting = [(automaton.start, False)]  # Each with whether a word has begun.
    paths: Paths = {"begin": {waiting[0]: EMPTY}}
    ends: defaultdict[tuple[tuple[int, State], ...], list[object]] = defaultdict(list)
    for place in waiting:
        if len(waiting) > _MOST_STATES_TO_REWRITE:
            return []
        steps = automaton.steps(place[0])
        by_space = [(bits & space_bits, to) for bits, to in steps if bits & space_bits]
        onward = {(to, True): bits & ~space_bits for bits, to in steps}
        if not place[1]:
            onward |= {(to, False): bits for bits, to in by_space}
        elif by_space:
            ends[tuple(sorted(by_space, key=itemgetter(0)))].append(place)
        if place[0].can_end:
            ends[()].append(place)
        paths[place] = {to: chars(letters.ranges(b)) for to, b in onward.items() if b}
        waiting += [to for to, bits in onward.items() if bits and to not in waiting]
    return [
        (
            join_paths(paths | {p: paths[p] | {"end": EMPTY} for p in places}),
            _after(rest, letters) if rest else EMPTY,
        )
        for rest, places in ends.items()
    ]


def _after(steps: Iterable[tuple[int, State]], letters: Letters) -> Node:
    """A regex for the texts that take one of the steps, and then complete a match."""
    return alt(
        seq(chars(letters.ranges(bits)), alt(map(_what_is_left, state.threads)))
        for bits, state in steps
    )


def _what_is_left(thread: Thread) -> Node:
    """A regex for the texts that complete the thread's match."""
    parts: list[Node] = []
    while thread:
        node, done, thread = thread
        if isinstance(node, Text):
            node = text(node.text[done:])
        elif isinstance(node, Seq):
            node = seq(*node.items[done:])
        elif isinstance(node, Repeat):
            most = None if node.most is None else node.most - done
            node = repeat(node.item, max(node.least - done, 0), most)
        parts.append(node)
    return seq(*parts)


def _as_regex(automaton: Automaton, letters: Letters) -> Node:
    automaton.shrink()
    paths: Paths = {"begin": {automaton.start: EMPTY}}
    for state in automaton.states(_MOST_STATES_TO_REWRITE):
        steps = automaton.steps(state)
        paths[state] = {then: chars(letters.ranges(bits)) for bits, then in steps}
        if state.can_end:
            paths[state]["end"] = EMPTY
    return join_paths(paths)


def join_paths(paths: Paths) -> Node:
    """The regex for all ways from "begin" to "end".

    It takes out one state after the other, and joins the paths that led through it.
    """
    paths = {state: dict(onward) for state, onward in paths.items()}
    for state in [state for state in reversed(paths) if state != "begin"]:
        onward = paths.pop(state)
        loop = repeat(onward.pop(state, NOTHING))
        for others in paths.values():
            if way_in := others.pop(state, None):
                for to, way_out in onward.items():
                    others[to] = alt(
                        [others.get(to, NOTHING), seq(way_in, loop, way_out)]
                    )
    return paths["begin"].get("end", NOTHING)
