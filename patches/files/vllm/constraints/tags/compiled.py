# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A structural tag in the engine core, with what its sequences share."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, cast

from vllm.grammars.constraint import Constraint
from vllm.grammars.tags import envelope
from vllm.grammars.tags.envelope import Free, Hole, Node, State, Stops, Thread, Token
from vllm.grammars.tags.markers import Markers
from vllm.grammars.tags.parts import Part, hole, xml_arguments
from vllm.grammars.tags.reader import Site, read_tag
from vllm.vocab.token_table import TokenTable

from ..compile.shared_grammar import SharedGrammar
from ..masks.mask_budget import Untimed, stop_if_overrun
from ..masks.matcher import Matcher
from .parts import RewrittenPart, WithTail
from .token_search import Flags, TokenSearch, has, packed

_MOST_MASKS, _MOST_STEPS = 128, 8192
_MOST_ENDINGS = 32
"""How many ways to end a piece within a longer token are tried for each mask."""
_MOST_FORCED_BYTES = 4096


class Ending(NamedTuple):
    """A text with which a piece may end, as the beginning of a token."""

    ids: list[int]
    """Tokens that spell the text."""
    allows: list[int]
    """The tokens that are allowed if the piece can end so."""


def markers_of(table: TokenTable) -> Markers:
    """The model's markers. An EOS is none, since it ends the output."""
    named = table.named_ids.items()
    return Markers({name: i for name, i in named if i not in table.eos_ids})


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
        self.search, self._markers, self._compile = search, markers, compile_piece
        self._start, self._slots, self.parts = read_tag(tag, markers, self._fill)
        self._rewritten: list[RewrittenPart] = []
        self._slow: dict[bytes, object] = {}
        self.size = _MOST_MASKS * len(search.texts) // 8
        """The bytes of its masks, at most."""
        # Equal states as one object are quick to look up.
        self._known: Callable[[State], State] = lru_cache(_MOST_STEPS)(lambda s: s)
        self.after_byte = lru_cache(_MOST_STEPS)(self._after_byte)
        self.threads_at = lru_cache(_MOST_STEPS)(_threads_at)
        self.mask = lru_cache(_MOST_MASKS)(self._mask)
        self.forced = lru_cache(_MOST_MASKS)(self._forced)
        self.endings = lru_cache(_MOST_MASKS)(self._endings)
        self.ending = lru_cache(_MOST_STEPS)(self._ending)
        self.after_hole = lru_cache(_MOST_MASKS)(self._after_hole)
        self._entering = lru_cache(_MOST_MASKS)(self._find_entering)

    def load(self, parts: list[RewrittenPart]) -> None:
        """Take the rewritten `parts`, and do now what would hold up a step."""
        self._rewritten = parts
        for slot in self._slots:
            if parts[slot.site.number].is_slow:
                for each in envelope.holes_in(slot.node):
                    source = WithTail(each.piece, each.tail)
                    self._slow[source.key] = self._compile(source)
        self.start = self._known(envelope.settled([(self._start, None, None)]))
        self.mask(self.start)

    def enter(self, place: Hole) -> Matcher:
        """A matcher for the hole's piece and tail. Its caller's budget times it."""
        source = WithTail(place.piece, place.tail)
        grammar = self._slow.get(source.key) or self._compile(source)
        return Matcher(cast(SharedGrammar, grammar), self.search.table, Untimed())

    def after_text(self, state: State, text: bytes) -> State:
        """The state after this text. No hole takes any of it."""
        for byte in text:
            state = self.after_byte(state, byte)
        return state

    def after_marker(self, state: State, token_id: int) -> State:
        """The state of the threads that wait for this very token."""
        return self._known(envelope.after_marker(state, token_id))

    def joined(self, states: list[State]) -> State:
        """The state with the threads of all these."""
        alive = list(filter(None, states))
        if len(alive) == 1:
            return alive[0]
        return self._known(frozenset().union(*alive))

    def _fill(self, part: Part, site: Site) -> Node:
        pieces, cases = self._rewritten[site.number].unpack()
        if cases and part.style:
            return xml_arguments(cases, pieces, part.style, site.stops, self._markers)
        return hole(pieces[0], site.stops, site.then)

    def _after_byte(self, state: State, byte: int) -> State:
        stop_if_overrun()
        return self._known(envelope.after_byte(state, byte))

    def _after_hole(self, thread: tuple[Node, Any, Thread]) -> State:
        """The state after the hole's piece and tail."""
        place, _, rest = thread
        assert isinstance(place, Hole)
        return self.after_text(self._known(envelope.settled([rest])), place.tail)

    def _mask(self, state: State) -> bytes:
        """The ids that may follow. Holes at the very start take none of them."""
        flags = self.search.no_flags()
        self._allow(flags, state, b"")
        flags[list(self.threads_at(state).markers)] = True
        flags[self.search.table.eos_ids] = None in state
        return packed(flags)

    def _allow(self, flags: Flags, state: State, start: bytes) -> None:
        """Allow the tokens that begin with `start`, which has led to this state."""
        search, waiting = self.search, [(state, start)]
        for state, start in waiting:
            ids, size = search.beginning_with(start), len(start)
            threads = self.threads_at(state)
            for token_id in ids:
                if len(search.texts[token_id]) > size:
                    break
                flags[token_id] = True
            for stops, before in threads.free:
                doubtful = list(search.completing(stops, before, start))
                were_allowed = flags[doubtful]
                flags[ids] = True
                flags[doubtful] = were_allowed
                for i in doubtful:
                    flags[i] |= bool(self.after_text(state, search.texts[i][size:]))
            for place, _, _ in threads.holes if start else ():
                assert isinstance(place, Hole)
                if len(ids) and len(search.texts[ids[-1]]) > size:
                    flags[self._entering(place, start)] = True
            for byte in envelope.next_bytes(state):
                if len(search.beginning_with(longer := start + bytes([byte]))):
                    waiting.append((self.after_byte(state, byte), longer))

    def _find_entering(self, place: Hole, start: bytes) -> list[int]:
        """The tokens that begin with `start`, and go on within the hole."""
        search, matcher, found = self.search, self.enter(place), []
        first = matcher.next_token_bitmask()
        for byte in range(256):
            if (alone := search.spell(bytes([byte]))) and not has(first, alone[0]):
                continue
            stop_if_overrun()
            for token_id in search.beginning_with(start + bytes([byte])).tolist():
                rest = search.table.texts[token_id][len(start) :]
                if not (ids := search.spell(rest)) or not has(first, ids[0]):
                    continue
                is_allowed = len(ids) == 1 or matcher.would_accept(ids)
                if is_allowed and place.stops.first_end(rest) is None:
                    found.append(token_id)
        return found

    def _endings(self, thread: tuple[Node, Any, Thread]) -> list[Ending]:
        """The endings that have all of the hole's tail, the commonest first."""
        place, texts = thread[0], {}
        assert isinstance(place, Hole)
        last = (b"}" if place.piece.kind == "object" else b"") + place.tail
        for token_id in self.search.containing(last) if place.tail else ():
            text = self.search.table.texts[token_id]
            ends = (
                at + len(last) for at in range(len(text)) if text.startswith(last, at)
            )
            texts |= dict.fromkeys(text[:end] for end in ends)
        texts = {place.tail: None} | texts if place.tail else texts
        found = (self.ending(thread, text) for text in list(texts)[: 4 * _MOST_ENDINGS])
        return list(filter(None, found))[:_MOST_ENDINGS]

    def _ending(self, thread: tuple[Node, Any, Thread], text: bytes) -> Ending | None:
        """The ending by this text, or None if the piece's mask has all its tokens."""
        place, search = thread[0], self.search
        assert isinstance(place, Hole)
        if not len(ids := search.beginning_with(text)):
            return None
        self._allow(flags := search.no_flags(), self.after_hole(thread), text)
        is_stopped = place.tail.endswith(place.stops.texts)
        allows = [
            token_id
            for token_id in ids[flags[ids]].tolist()
            if (own := search.table.texts[token_id]) and (is_stopped or own != text)
        ]
        spelled = search.spell(text)
        return Ending(spelled, allows) if allows and spelled else None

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


class _Threads(NamedTuple):
    """A state's threads, by what they wait for."""

    holes: list[tuple[Node, Any, Thread]]
    markers: set[int]
    free: set[tuple[Stops, bytes]]
    """Each with the end of its text so far."""
    is_all_holes: bool


def _threads_at(state: State) -> _Threads:
    threads = list(filter(None, state))
    holes = [thread for thread in threads if isinstance(thread[0], Hole)]
    return _Threads(
        holes,
        {node.id for node, _, _ in threads if isinstance(node, Token)},
        {(n.stops, done or b"") for n, done, _ in threads if isinstance(n, Free)},
        len(holes) == len(state),
    )
