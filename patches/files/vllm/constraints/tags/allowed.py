# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The tokens that may follow the readings of an output in a structural tag.

A `Step` takes each of them. It also takes a few that are left out here: those that pass
through all of a hole, reach one from free text, or leave one in a rare way.
"""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from vllm.grammars.tags import envelope
from vllm.grammars.tags.envelope import Hole, State

from ..masks.mask_budget import stop_if_overrun
from ..masks.matcher import Matcher
from .compiled import AtHole, CompiledTag, remembered
from .parts import may_have_a_head
from .step import Inside, Readings
from .token_search import Flags, Ids, either, has, packed, unpacked

_MOST_MASKS, _MOST_TEXTS = 128, 1024
_MOST_ENDINGS = 32
"""How many ways to end a piece within a longer token are tried for each mask."""
_MOST_TRIED = 2048
"""Of the tokens that may enter a piece. For more, it is compiled with their start."""


class _Ending(NamedTuple):
    """A text with which a piece may end, as the beginning of a token."""

    text: bytes
    ids: list[int]
    """Tokens that spell the text."""
    indices: Ids
    bits: npt.NDArray[np.uint8]
    """A bitmask's bytes at `indices`: what is allowed if the piece can end so."""


class AllowedTokens:
    """One tag's masks. It is thread-safe."""

    def __init__(self, tag: CompiledTag) -> None:
        self._tag, self._search = tag, tag.search
        self._mask_size = len(tag.search.no_flags()) // 8
        self.size = _MOST_MASKS * self._mask_size
        """The bytes of the masks that it keeps, at most."""
        self._outside = remembered(self._find_outside, _MOST_MASKS)
        self._entering = remembered(self._find_entering, _MOST_MASKS)
        self._endings = remembered(self._find_endings, _MOST_MASKS)
        self._ending = remembered(self._find_ending, _MOST_TEXTS)
        self._outside(tag.start)

    def after(self, readings: Readings) -> bytes:
        """The bitmask of the ids that may follow."""
        state, insides = readings
        masks: list[bytes | bytearray] = [self._within(each) for each in insides]
        if not (masks and self._tag.threads_at(state).is_all_holes):
            masks.append(self._outside(state))
        return bytes(either(masks))

    def _within(self, inside: Inside) -> bytearray:
        """The tokens that stay in the hole, or that leave it before their end."""
        stop_if_overrun()
        thread, matcher, _, recent = inside
        hole, own = thread[0], matcher.next_token_bitmask()
        bits, search = bytearray(own[: self._mask_size]), self._search
        for i in (*search.table.eos_ids, *search.completing(hole.stops, recent)):
            bits[i >> 3] &= ~(1 << (i & 7))
        begun = (self._ending(thread, rest) for rest in hole.tails.rests(recent))
        for text, ids, indices, more in (*filter(None, begun), *self._endings(thread)):
            if (
                has(own, ids[0])
                and matcher.would_accept(ids, Matcher.is_accepting)
                and hole.stops.first_end(recent + text[:-1], len(recent)) is None
            ):
                np.frombuffer(bits, np.uint8)[indices] |= more
        return bits

    def _find_outside(self, state: State) -> bytes:
        """The ids that may follow. Holes at the very start take none of them."""
        flags = self._search.no_flags()
        self._allow(flags, state, b"")
        flags[list(self._tag.threads_at(state).markers)] = True
        flags[self._search.table.eos_ids] = None in state
        return packed(flags)

    def _allow(self, flags: Flags, state: State, start: bytes) -> None:
        """Allow the tokens that begin with `start`, which has led to this state."""
        tag, search, waiting = self._tag, self._search, [(state, start)]
        for state, start in waiting:
            stop_if_overrun()
            ids, size = search.beginning_with(start), len(start)
            threads = tag.threads_at(state)
            for token_id in ids:
                if len(search.texts[token_id]) > size:
                    break
                flags[token_id] = True
            for stops, before in () if flags[ids].all() else threads.free:
                doubtful = np.fromiter(search.completing(stops, before, start), int)
                were_allowed = flags[doubtful]
                flags[ids] = True
                flags[doubtful] = were_allowed
                for i in doubtful[~were_allowed].tolist():
                    if tag.after_text(state, search.texts[i][size:]):
                        flags[i] = True
            if start and len(ids) and len(search.texts[ids[-1]]) > size:
                for place, _, _ in threads.holes:
                    flags[self._entering(place, start)] = True
            for byte in envelope.next_bytes(state):
                onward = search.beginning_with(longer := start + bytes([byte]))
                if not flags[onward].all():
                    waiting.append((tag.after_byte(state, byte), longer))

    def _find_entering(self, place: Hole, start: bytes) -> Ids:
        """The tokens that begin with `start`, and go on within the hole."""
        search, found = self._search, []
        is_common = len(search.beginning_with(start)) > _MOST_TRIED
        if is_common and start.isascii() and may_have_a_head(place.piece):
            flags = unpacked(
                self._tag.enter(place, start.decode()).next_token_bitmask()
            )
            flags[list(search.completing(place.stops, b"", start))] = False
            ids = search.beginning_with(start)
            return ids[flags[ids]]
        matcher = self._tag.enter(place)
        first = matcher.next_token_bitmask()
        for byte in range(256):
            if (alone := search.spell(bytes([byte]))) and not has(first, alone[0]):
                continue
            stop_if_overrun()
            for token_id in search.beginning_with(start + bytes([byte])).tolist():
                rest = search.table.texts[token_id][len(start) :]
                if not (spelled := search.spell(rest)) or not has(first, spelled[0]):
                    continue
                is_allowed = len(spelled) == 1 or matcher.would_accept(spelled)
                if is_allowed and place.stops.first_end(rest) is None:
                    found.append(token_id)
        return np.array(found, np.int64)

    def _find_endings(self, thread: AtHole) -> list[_Ending]:
        """The endings that have all of the hole's tail, the commonest first."""
        if not (tail := thread[0].tail):
            return []
        last = (b"}" if thread[0].piece.kind == "object" else b"") + tail
        texts = {tail: None}
        for token_id in self._search.containing(last):
            text, at = self._search.table.texts[token_id], -1
            while (at := text.find(last, at + 1)) >= 0:
                texts[text[: at + len(last)]] = None
            if len(texts) > 4 * _MOST_ENDINGS:
                break
        found = (self._ending(thread, text) for text in texts)
        return list(filter(None, found))[:_MOST_ENDINGS]

    def _find_ending(self, thread: AtHole, text: bytes) -> _Ending | None:
        """The ending by this text, or None if the piece's mask has all its tokens."""
        place, search = thread[0], self._search
        if not len(ids := search.beginning_with(text)):
            return None
        self._allow(flags := search.no_flags(), self._tag.after_hole(thread), text)
        if not place.tail.endswith(place.stops.texts):
            flags[ids[0]] &= search.texts[ids[0]] != text
        flags[search.control_ids] = False
        bits = np.packbits(flags, bitorder="little")
        indices, spelled = np.flatnonzero(bits), search.spell(text)
        if not (len(indices) and spelled):
            return None
        return _Ending(text, spelled, indices, bits[indices])
