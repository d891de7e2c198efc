# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Where one token leads the readings of an output in a structural tag."""

from typing import NamedTuple

from vllm.grammars.tags import envelope
from vllm.grammars.tags.envelope import LONGEST_STOP, State

from ..masks.matcher import Matcher
from .compiled import AtHole, CompiledTag


class Inside(NamedTuple):
    """A reading of the output in which it is within a hole."""

    thread: AtHole
    matcher: Matcher
    num_tokens: int = 0
    """How many the matcher had accepted by then."""
    recent: bytes = b""
    """The end of the hole's text, or all of a key."""


class Readings(NamedTuple):
    state: State
    insides: tuple[Inside, ...]


class Step:
    """Collects the readings after one token. It moves the matchers that take it."""

    def __init__(self, tag: CompiledTag) -> None:
        self._tag, self._search = tag, tag.search
        self._states: list[State] = []
        self._insides: list[Inside] = []
        self._entered: set[tuple[AtHole, int]] = set()
        """Each hole that has begun, with the bytes of the token that were left."""
        self._is_text = True

    def begin(self) -> Readings:
        """The readings before the first token."""
        self._states.append(self._tag.start)
        return self._arrive()

    def take(self, before: Readings, token_id: int) -> Readings | None:
        """The readings after this token, or None if it is not allowed."""
        state, text = before.state, self._search.texts[token_id]
        self._is_text = bool(self._search.table.texts[token_id])
        if token_id in self._tag.threads_at(state).markers:
            self._states.append(self._tag.after_marker(state, token_id))
        self._follow(self._tag.after_byte(state, text[0]), text[1:])
        for inside in before.insides:
            self._move(inside, text, [token_id])
        return self._arrive() if self._insides or any(self._states) else None

    def _follow(self, state: State, text: bytes) -> None:
        """Note where the rest of the token leads from the state."""
        for at, byte in enumerate(text):
            if not state:
                return
            for thread in self._tag.threads_at(state).holes:
                if self._is_text and (inside := self._enter(thread, len(text) - at)):
                    self._move(inside, text[at:], self._search.spell(text[at:]))
            state = self._tag.after_byte(state, byte)
        self._states.append(state)

    def _move(self, inside: Inside, text: bytes, ids: list[int] | None) -> None:
        """`_follow` for a hole, and the text that these ids spell."""
        thread, matcher, count, recent = inside
        hole, whole, end = thread[0], recent + text, len(recent)
        stop = hole.stops.first_end(whole, end)
        # It leaves before the text's end, or with a stop, after which it cannot stay.
        last = stop or len(whole) - 1
        while 0 < (end := hole.tails.first_end(whole, end) or 0) <= last:
            first = self._search.spell(whole[len(recent) : end])
            if first and matcher.would_accept(first, Matcher.is_accepting):
                self._follow(self._tag.after_hole(thread), whole[end:])
        if stop is None and ids and all(map(matcher.try_accept, ids)):
            recent = whole if hole.is_key else whole[-LONGEST_STOP:]
            self._stay(Inside(thread, matcher, count + len(ids), recent))

    def _stay(self, inside: Inside) -> None:
        """Note the reading, and the state after it if it may end here."""
        thread, matcher, _, recent = inside
        hole, _, rest = thread
        if recent.endswith(hole.tail) and matcher.is_accepting():
            if hole.is_key:
                self._states.append(envelope.after_key(rest, recent.decode()))
            else:
                self._states.append(self._tag.after_hole(thread))
            if matcher.has_ended():
                return
        self._insides.append(inside)

    def _enter(self, thread: AtHole, bytes_left: int) -> Inside | None:
        """A new reading, or None if another has entered the hole at the same byte."""
        if (thread, bytes_left) in self._entered:
            return None
        self._entered.add((thread, bytes_left))
        return Inside(thread, self._tag.enter(thread[0]))

    def _arrive(self) -> Readings:
        """All readings so far, and one within each hole that begins."""
        for state in self._states:  # It grows if a piece can be empty.
            for thread in self._tag.threads_at(state).holes:
                if inside := self._enter(thread, 0):
                    self._stay(inside)
        return Readings(self._tag.joined(self._states), tuple(self._insides))
