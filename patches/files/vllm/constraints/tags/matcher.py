# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""One sequence's place in a structural tag."""

from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from ..errors import LogitsSpecError
from ..masks.mask_budget import MaskBudget
from ..masks.matcher import Matcher
from .allowed import AllowedTokens
from .compiled import CompiledTag
from .step import Readings, Step

_Result = TypeVar("_Result")

_MOST_KEPT = 1024
"""For how many tokens the readings are kept. To go back further, it starts again."""


class SharedTag(NamedTuple):
    """What the sequences of one tag share."""

    tag: CompiledTag
    allowed: AllowedTokens

    def new_matcher(self, budget: MaskBudget) -> "TagMatcher":
        return TagMatcher(self, budget)


class TagMatcher:
    """Is for a tag what `Matcher` is for other constraints, and raises alike."""

    def __init__(self, shared: SharedTag, budget: MaskBudget) -> None:
        (self._tag, self._allowed), self._budget = shared, budget
        self._search = shared.tag.search
        self._accepted: list[int] = []

    def next_token_bitmask(self) -> bytes:
        """The ids that may follow."""
        return self._run(self._allowed.after, self._history[-1])

    def try_accept(self, token_id: int) -> bool:
        """Whether the token is allowed. If so, the state moves past it."""
        if readings := self._run(self._after, self._history[-1], token_id):
            self._history.append(readings)
            self._accepted.append(token_id)
        else:
            self._restore_matchers()
        return readings is not None

    def rollback(self, num_tokens: int) -> None:
        """Take back the last accepted tokens."""
        del self._accepted[len(self._accepted) - num_tokens :]
        if num_tokens >= len(self._history):
            del self._history
            return
        for _ in range(num_tokens):
            self._history.pop()
        self._restore_matchers()

    def has_ended(self) -> bool:
        """Whether only an EOS can follow."""
        state, insides = self._history[-1]
        return not insides and state == {None}

    def text_ahead(self, in_a_piece: Callable[[Matcher], bytes]) -> bytes:
        """The text that must come next, with the names of its markers.

        `in_a_piece` gives that text for a piece's matcher, and does not move it.
        """
        state, insides = self._history[-1]
        if not insides:
            return self._tag.forced(state)
        if len(insides) > 1 or not self._tag.threads_at(state).is_all_holes:
            return b""
        ((thread, matcher, _, recent),) = insides
        text = in_a_piece(matcher)
        if thread[0].is_key or not (recent + text).endswith(thread[0].tail):
            return text
        ids = self._search.spell(text)
        if ids and matcher.would_accept(ids, Matcher.has_ended):
            return text + self._tag.forced(self._tag.after_hole(thread))
        return text

    @cached_property
    def _history(self) -> deque[Readings]:
        """The readings at first and after each token, or the last of those."""
        found = deque([self._run(Step(self._tag).begin)], _MOST_KEPT)
        for token_id in self._accepted:
            readings = self._after(found[-1], token_id)
            assert readings
            found.append(readings)
        return found

    def _after(self, before: Readings, token_id: int) -> Readings | None:
        if token_id in self._search.table.eos_ids:
            return before if None in before.state else None
        if 0 <= token_id < len(self._search.texts) and self._search.texts[token_id]:
            return Step(self._tag).take(before, token_id)
        return None

    def _restore_matchers(self) -> None:
        for _, matcher, num_tokens, _ in self._history[-1].insides:
            matcher.rollback(len(matcher.accepted) - num_tokens)

    def _run(self, work: Callable[..., _Result], *arguments: Any) -> _Result:
        try:
            return self._budget.run(work, *arguments)
        except LogitsSpecError:
            raise
        except ValueError as e:
            raise LogitsSpecError(str(e)) from None
