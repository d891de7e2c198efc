# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""One sequence's place in a structural tag."""

from collections.abc import Callable
from typing import Any, NamedTuple

from vllm.grammars.tags import envelope
from vllm.grammars.tags.envelope import LONGEST_STOP, Hole, Node, State, Thread

from ..errors import LogitsSpecError
from ..masks.mask_budget import MaskBudget
from ..masks.matcher import Matcher
from .compiled import CompiledTag
from .token_search import either, has


class _Inside(NamedTuple):
    """A reading of the output in which it is within a hole."""

    thread: tuple[Node, Any, Thread]
    hole: Hole
    matcher: Matcher
    num_tokens: int = 0
    """How many the matcher had accepted by then."""
    recent: bytes = b""


class _Place(NamedTuple):
    state: State
    insides: tuple[_Inside, ...]


class TagMatcher:
    """Is for a tag what `Matcher` is for other constraints, and raises alike."""

    def __init__(self, tag: CompiledTag, budget: MaskBudget) -> None:
        self._tag, self._search, self._budget = tag, tag.search, budget
        self._eos_ids = tag.search.table.eos_ids
        self._size = len(tag.search.no_flags()) // 8
        self._places = [self._arrive([tag.start], [])]
        """The first, and one after each accepted token."""

    def next_token_bitmask(self) -> bytes:
        """The ids that may follow."""
        return bytes(self._run(self._allowed))

    def try_accept(self, token_id: int) -> bool:
        """Whether the token is allowed. If so, the state moves past it."""
        if token_id in self._eos_ids:
            place = self._places[-1] if None in self._places[-1].state else None
        elif 0 <= token_id < len(self._search.texts) and self._search.texts[token_id]:
            place = self._run(self._after_token, token_id)
        else:
            place = None
        if place:
            self._places.append(place)
        return place is not None

    def rollback(self, num_tokens: int) -> None:
        """Take back the last accepted tokens."""
        del self._places[len(self._places) - num_tokens :]
        for inside in self._places[-1].insides:
            inside.matcher.rollback(len(inside.matcher.accepted) - inside.num_tokens)

    def has_ended(self) -> bool:
        """Whether only an EOS can follow."""
        return self._places[-1] == ({None}, ())

    def text_ahead(self, in_a_piece: Callable[[Matcher], bytes]) -> bytes:
        """The text that must come next, with the names of its markers.

        `in_a_piece` gives that text for a piece's matcher, and does not move it.
        """
        state, insides = self._places[-1]
        if not insides:
            return self._tag.forced(state)
        if len(insides) > 1 or not self._tag.threads_at(state).is_all_holes:
            return b""
        (inside,) = insides
        text = in_a_piece(inside.matcher)
        if inside.hole.is_key or not (inside.recent + text).endswith(inside.hole.tail):
            return text
        ids = self._search.spell(text)
        if ids and inside.matcher.would_accept(ids, Matcher.has_ended):
            return text + self._tag.forced(self._tag.after_hole(inside.thread))
        return text

    def _run(self, work: Callable[..., Any], *arguments: object) -> Any:
        try:
            return self._budget.run(work, *arguments)
        except LogitsSpecError:
            raise
        except ValueError as e:
            raise LogitsSpecError(str(e)) from None

    def _allowed(self) -> bytes | bytearray:
        state, insides = self._places[-1]
        masks: list[bytes | bytearray] = [self._allowed_in(each) for each in insides]
        if not (masks and self._tag.threads_at(state).is_all_holes):
            masks.append(self._tag.mask(state))
        return either(masks)

    def _allowed_in(self, inside: _Inside) -> bytearray:
        """The tokens that stay in the hole, or that leave it before their end."""
        thread, hole, matcher, _, recent = inside
        own = matcher.next_token_bitmask()
        bits = bytearray(own[: self._size])
        for i in (*self._eos_ids, *self._search.completing(hole.stops, recent)):
            bits[i >> 3] &= ~(1 << (i & 7))
        begun = (self._tag.ending(thread, rest) for rest in hole.tails.rests(recent))
        for ids, allows in (*filter(None, begun), *self._tag.endings(thread)):
            if has(own, ids[0]) and matcher.would_accept(ids, Matcher.is_accepting):
                for i in allows:
                    bits[i >> 3] |= 1 << (i & 7)
        return bits

    def _after_token(self, token_id: int) -> _Place | None:
        (state, before), text = self._places[-1], self._search.texts[token_id]
        states: list[State] = []
        insides: list[_Inside] = []
        if token_id in self._tag.threads_at(state).markers:
            states.append(self._tag.after_marker(state, token_id))
        is_text = bool(self._search.table.texts[token_id])
        self._follow(state, text, is_text, states, insides)
        for inside in before:
            self._move(inside, text, [token_id], states, insides)
        return self._arrive(states, insides) if insides or any(states) else None

    def _follow(
        self,
        state: State,
        text: bytes,
        may_enter: bool,
        states: list[State],
        insides: list[_Inside],
    ) -> None:
        """Add to the lists where the text leads from the state.

        It may enter holes, except those at the state itself.
        """
        for at, byte in enumerate(text, 1):
            if not (state := self._tag.after_byte(state, byte)):
                return
            holes = self._tag.threads_at(state).holes
            for thread in holes if may_enter and at < len(text) else ():
                ids = self._search.spell(text[at:])
                self._move(self._enter(thread), text[at:], ids, states, insides)
        states.append(state)

    def _move(
        self,
        inside: _Inside,
        text: bytes,
        ids: list[int] | None,
        states: list[State],
        insides: list[_Inside],
    ) -> None:
        """`_follow` for a hole, and the text that these ids spell."""
        thread, hole, matcher, count, recent = inside
        whole, end = recent + text, len(recent)
        stop = hole.stops.first_end(whole, end)
        # It leaves before the text's end, or with a stop, after which it cannot stay.
        while (end := hole.tails.first_end(whole, end) or 0) and end <= (
            stop or len(whole) - 1
        ):
            first = self._search.spell(whole[len(recent) : end])
            if first and matcher.would_accept(first, Matcher.is_accepting):
                state = self._tag.after_hole(thread)
                self._follow(state, whole[end:], False, states, insides)
        if stop is None and ids and all(map(matcher.try_accept, ids)):
            recent = whole if hole.is_key else whole[-LONGEST_STOP:]
            self._stay(
                _Inside(thread, hole, matcher, count + len(ids), recent),
                states,
                insides,
            )

    def _stay(
        self, inside: _Inside, states: list[State], insides: list[_Inside]
    ) -> None:
        """Add the reading to the lists, and the state after it if it may end here."""
        thread, hole, matcher, _, recent = inside
        if recent.endswith(hole.tail) and matcher.is_accepting():
            if hole.is_key:
                states.append(envelope.after_key(thread[2], recent.decode()))
            else:
                states.append(self._tag.after_hole(thread))
            if matcher.has_ended():
                return
        insides.append(inside)

    def _enter(self, thread: tuple[Node, Any, Thread]) -> _Inside:
        assert isinstance(hole := thread[0], Hole)
        return _Inside(thread, hole, self._tag.enter(hole))

    def _arrive(self, states: list[State], insides: list[_Inside]) -> _Place:
        """The place with all these readings, and one within each hole that begins."""
        entered: set[Thread] = set()
        for state in states:  # It grows if a piece can be empty.
            for thread in self._tag.threads_at(state).holes:
                if thread not in entered:
                    entered.add(thread)
                    self._stay(self._enter(thread), states, insides)
        return _Place(self._tag.joined(states), tuple(insides))
