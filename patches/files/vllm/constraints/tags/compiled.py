# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A structural tag in the engine core: its states and pieces, for all its sequences."""

import weakref
from collections.abc import Callable
from functools import lru_cache, partial
from types import MethodType
from typing import Any, NamedTuple, TypeVar, cast

from vllm.grammars.constraint import Constraint
from vllm.grammars.tags import envelope
from vllm.grammars.tags.envelope import Free, Hole, Node, State, Stops, Thread, Token
from vllm.grammars.tags.markers import Markers
from vllm.grammars.tags.parts import Part, hole, xml_arguments
from vllm.grammars.tags.reader import read_tag
from vllm.grammars.tags.slots import Site
from vllm.vocab.token_table import TokenTable

from ..compile.shared_grammar import SharedGrammar
from ..masks.mask_budget import Untimed, stop_if_overrun
from ..masks.matcher import Matcher
from .parts import RewrittenPart, WithTail
from .token_search import TokenSearch

_Result = TypeVar("_Result")

_MOST_STEPS = 8192
_MOST_THREADS = 100_000
"""Of all the states that are remembered."""
_MOST_FORCED_BYTES = 4096

AtHole = tuple[Hole, Any, Thread]
"""A thread that stands at a hole."""


class Threads(NamedTuple):
    """A state's threads, by what they wait for."""

    holes: list[AtHole]
    markers: set[int]
    free: set[tuple[Stops, bytes]]
    """Each with the end of its text so far."""
    is_all_holes: bool


def markers_of(table: TokenTable) -> Markers:
    """The model's markers. An EOS is none, since it ends the output."""
    named = table.named_ids.items()
    return Markers({name: i for name, i in named if i not in table.eos_ids})


def remembered(method: Callable[..., _Result], size: int) -> Callable[..., _Result]:
    """The method with a cache, which its object can hold without a reference cycle."""
    assert isinstance(method, MethodType)
    return lru_cache(size)(partial(method.__func__, weakref.proxy(method.__self__)))


class CompiledTag:
    """It is thread-safe once `load` has returned. Raises `ValueError` for a wrong tag.

    `compile_piece` gives the `SharedGrammar` of a `WithTail`, from a cache.
    """

    def __init__(
        self,
        tag: Constraint,
        markers: Markers,
        search: TokenSearch,
        compile_piece: Callable[[WithTail], object],
    ) -> None:
        self.search, self._compile = search, compile_piece
        self._rewritten: list[RewrittenPart] = []
        fill = partial(_fill, self._rewritten, markers)
        self._start, self._slots, self.parts = read_tag(tag, markers, fill)
        self._slow: dict[bytes, object] = {}
        self._states: dict[State, State] = {}
        self._num_threads = 0
        self._forget_steps()

    def load(self, parts: list[RewrittenPart]) -> None:
        """Take the rewritten `parts`, and do now what would hold up a step."""
        self._rewritten += parts
        for slot in self._slots:
            if parts[slot.site.number].is_slow:
                for each in envelope.holes_in(slot.node):
                    source = WithTail(each.piece, each.tail)
                    self._slow[source.key] = self._compile(source)
        self.start = self._known(envelope.settled([(self._start, None, None)]))
        for place, _, _ in self.threads_at(self.start).holes:
            self.enter(place)

    def enter(self, place: Hole, head: str = "") -> Matcher:
        """A matcher for the hole's piece and tail. Its caller's budget times it."""
        stop_if_overrun()
        source = WithTail(place.piece, place.tail, head)
        grammar = self._slow.get(source.key) or self._compile(source)
        return Matcher(cast(SharedGrammar, grammar), self.search.table, Untimed())

    def after_text(self, state: State, text: bytes) -> State:
        """The state after this text. No hole takes any of it."""
        for byte in text:
            if not (state := self.after_byte(state, byte)):
                break
        return state

    def joined(self, states: list[State]) -> State:
        """The state with the threads of all these."""
        alive = list(filter(None, states))
        if len(alive) == 1:
            return alive[0]
        return self._known(frozenset().union(*alive))

    def _forget_steps(self) -> None:
        self.after_byte = remembered(self._after_byte, _MOST_STEPS)
        self.after_marker = remembered(self._after_marker, _MOST_STEPS)
        self.after_hole = remembered(self._after_hole, _MOST_STEPS)
        self.forced = remembered(self._forced, _MOST_STEPS // 64)
        self.threads_at = lru_cache(_MOST_STEPS)(_threads_at)

    def _known(self, state: State) -> State:
        """The same object for equal states, as that is quick to look up."""
        if (found := self._states.get(state)) is not None:
            return found
        self._num_threads += len(state) + 1
        if self._num_threads > _MOST_THREADS:
            self._states, self._num_threads = {}, len(state)
            self._forget_steps()
        return self._states.setdefault(state, state)

    def _after_byte(self, state: State, byte: int) -> State:
        stop_if_overrun()
        return self._known(envelope.after_byte(state, byte))

    def _after_marker(self, state: State, token_id: int) -> State:
        return self._known(envelope.after_marker(state, token_id))

    def _after_hole(self, thread: AtHole) -> State:
        """The state after the hole's piece and tail."""
        place, _, rest = thread
        return self.after_text(self._known(envelope.settled([rest])), place.tail)

    def _forced(self, state: State) -> bytes:
        """The fixed text that must follow, with the names of its markers."""
        text = b""
        while len(text) < _MOST_FORCED_BYTES and None not in state:
            threads, onward = self.threads_at(state), envelope.next_bytes(state)
            if threads.free or threads.holes or len(onward) + len(threads.markers) != 1:
                break
            for token_id in threads.markers:
                text += self.search.texts[token_id]
                state = self.after_marker(state, token_id)
            for byte in onward:
                text += bytes([byte])
                state = self.after_byte(state, byte)
        return text


def _fill(parts: list[RewrittenPart], markers: Markers, part: Part, site: Site) -> Node:
    pieces, cases = parts[site.number].unpack()
    if cases and part.style:
        return xml_arguments(cases, pieces, part.style, site.stops, markers)
    return hole(pieces[0], site.stops, site.then)


def _threads_at(state: State) -> Threads:
    threads = list(filter(None, state))
    holes = [(n, done, rest) for n, done, rest in threads if isinstance(n, Hole)]
    return Threads(
        holes,
        {node.id for node, _, _ in threads if isinstance(node, Token)},
        {(n.stops, done or b"") for n, done, _ in threads if isinstance(n, Free)},
        len(holes) == len(state),
    )
