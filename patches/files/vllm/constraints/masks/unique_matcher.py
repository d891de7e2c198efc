# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A matcher under which no key comes twice, nor an item of a unique array."""

import random
from collections import deque
from collections.abc import Iterable, Iterator

from ..compile.shared_grammar import SharedGrammar
from .json_position import Container, Position, beginning_with
from .mask_budget import stop_if_overrun
from .moving_matcher import MovingMatcher

_MOST_POSITIONS = 256
"""How many positions are kept. To go back further, the output is read again."""
_MOST_BLANKS = 1024
"""How many tokens of whitespace a search follows."""

_Step = tuple[int, Position]
"""A token, and the position after it."""
_Verdict = bool | Position
"""Whether a token is allowed, or the position from which a search has to find out."""


class UniqueMatcher(MovingMatcher):
    """Follows a grammar that has `repeats`, with fewer tokens than the grammar allows.

    It bans each token that completes a repeat, or after which only a repeat could come.
    Only `compute_bitmask` and `try_consume_tokens` know of that.
    """

    def __init__(self, grammar: SharedGrammar) -> None:
        super().__init__(grammar)
        assert grammar.repeats
        self._places, self._index = grammar.repeats
        self._texts = self._index.texts
        self._positions = deque([Position.first(self._places.root)], _MOST_POSITIONS)
        self._judged: Position | None = None
        self._verdicts: dict[int, _Verdict | None] = {}
        """The suspects at `_judged`. That stays the same within most strings."""
        self._way_out: int | None = None
        """The token that last led to a new element. It mostly does so again."""

    def compute_bitmask(self) -> bytes:
        bits, position = super().compute_bitmask(), self._positions[-1]
        if self._judged is not position:
            self._judged, self._verdicts = (
                position,
                dict.fromkeys(self._suspects(position)),
            )
        if not self._verdicts or self.is_error():
            return bits
        banned, dead_ends = [], set[bytes]()
        for token_id in _allowed_of(self._verdicts, bits):
            if (verdict := self._verdicts[token_id]) is None:
                then = position.after(self._texts[token_id])
                verdict = self._verdicts[token_id] = then is position or _judge(then)
            if isinstance(verdict, Position):
                verdict = self._leads_on((token_id, verdict), dead_ends)
            if not verdict:
                banned.append(token_id)
        return _without(bits, banned) if banned else bits

    def try_consume_tokens(self, tokens: list[int]) -> int:
        for count, token_id in enumerate(tokens):
            if not super().try_consume_tokens([token_id]):
                return count
            position = self._positions[-1]
            then = position.after(self._texts[token_id])
            verdict = then is position or _judge(then)
            if isinstance(verdict, Position):
                verdict = self._search(verdict, b"", set())
            if then is None or not verdict:
                super().rollback(1)
                return count
            self._positions.append(then)
        return len(tokens)

    def rollback(self, num_tokens: int) -> bool:
        is_sound = super().rollback(num_tokens)
        if num_tokens < len(self._positions):
            for _ in range(num_tokens):
                self._positions.pop()
        else:
            output = b"".join(self._texts[i] for i in self._tokens)
            position = Position.first(self._places.root).after(output)
            assert position
            self._positions = deque([position], _MOST_POSITIONS)
        return is_sound

    def _suspects(self, position: Position) -> list[int]:
        """The ids that might make a repeat or get stuck, and a few more."""
        index, container = self._index, position.container
        crossing = index.from_a_string if position.is_in_string else index.from_outside
        ids = list(crossing.to_a_string)
        if not self._places.has_only_open_keys:
            ids += crossing.further
            if _is_running_out(container):
                ids += crossing.to_a_comma
            if container.contents is not None:
                ids += crossing.to_a_bracket
        if position.could_repeat:
            is_open, size = container.place.supply.is_open, len(position.text)
            for element in beginning_with(position.text, container.seen):
                ids += index.endings.get(element[size:], ())
                if not is_open:
                    ids += index.beginnings(element[size:])
            if not (is_open or position.is_in_string):
                ids += index.outside
        return ids

    def _leads_on(self, step: _Step, dead_ends: set[bytes]) -> bool:
        """Whether the element that is due after the token can end as a new one."""
        token_id, then = step
        if (
            self._way_out is not None
            and self.validate_tokens([token_id, self._way_out]) == 2
            and _judge(then.after(self._texts[self._way_out])) is True
        ):
            return True
        text = self._texts[token_id]
        if text in dead_ends or not super().try_consume_tokens([token_id]):
            return False
        is_found = self._search(then, text, dead_ends)
        super().rollback(1)
        return is_found

    def _search(self, position: Position, text: bytes, dead_ends: set[bytes]) -> bool:
        """Whether tokens lead to a new element from `position`, where the grammar is.

        It follows only the beginnings of earlier elements. `text` has led there, and
        `dead_ends` gets each longer text that leads to none.
        """
        if (first := self._steps(position, 0)) is None:
            return True
        path = [(text, first)]
        while path:
            stop_if_overrun()
            text, steps = path[-1]
            if (step := next(steps, None)) is None:
                dead_ends.add(path.pop()[0])
                if path:
                    super().rollback(1)
                continue
            token_id, then = step
            text += self._texts[token_id]
            if text in dead_ends or not super().try_consume_tokens([token_id]):
                continue
            if (onward := self._steps(then, len(path))) is None:
                super().rollback(len(path))
                return True
            path.append((text, onward))
        return False

    def _steps(self, position: Position, depth: int) -> Iterator[_Step] | None:
        """The steps that are worth a search, or None if a token is sure to lead on."""
        bits = super().compute_bitmask()
        if self.is_error():
            return iter(())
        suspects = _allowed_of(dict.fromkeys(self._suspects(position)), bits)
        if others := int.from_bytes(_without(bits, suspects), "little"):
            self._way_out = (others & -others).bit_length() - 1
            return None
        steps: list[_Step] = []
        blanks: list[_Step] = []
        for token_id in suspects:
            verdict = _judge(position.after(self._texts[token_id]))
            if isinstance(verdict, Position):
                (blanks if verdict is position else steps).append((token_id, verdict))
            elif verdict:
                self._way_out = token_id
                return None
        # The same elements follow any whitespace, so one way through it is enough.
        is_blank = all(self._texts[i][:1].isspace() for i in suspects)
        if blanks and is_blank and depth < _MOST_BLANKS:
            steps.append(random.Random(depth).choice(blanks))
        return iter(steps)


def _judge(position: Position | None) -> _Verdict:
    """The verdict on a token that leads to this position, or to a repeat if None."""
    if position is None or not position.could_be_stuck:
        return position is not None
    return False if position.is_surely_stuck else position


def _is_running_out(container: Container | None) -> bool:
    """Whether it or one around it might have no new element left after one more."""
    while container:
        # The next element could be a zero, which is there with both signs.
        if len(container.seen) + 2 >= container.place.supply.size:
            return True
        container = container.parent
    return False


def _allowed_of(ids: Iterable[int], bits: bytes) -> list[int]:
    return [i for i in ids if bits[i >> 3] >> (i & 7) & 1]


def _without(bits: bytes, ids: list[int]) -> bytes:
    left = bytearray(bits)
    for i in ids:
        left[i >> 3] &= ~(1 << (i & 7))
    return bytes(left)
