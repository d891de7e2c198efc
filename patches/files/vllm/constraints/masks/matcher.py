# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""One sequence's place in a constraint that llguidance has compiled."""

from collections.abc import Callable
from typing import Protocol

from vllm.vocab.token_table import TokenTable

from ..compile.shared_grammar import SharedGrammar
from ..errors import LogitsSpecError, shorten
from .mask_budget import MaskBudget
from .moving_matcher import MovingMatcher
from .unique_matcher import UniqueMatcher
from .word_ends import without_unfinished_words

MAX_FORCED_BYTES = 32 << 10


class Follower(Protocol):
    """What the core needs of a `Matcher`. A structural tag has its own kind."""

    def next_token_bitmask(self) -> bytes: ...
    def try_accept(self, token_id: int) -> bool: ...
    def rollback(self, num_tokens: int) -> None: ...
    def has_ended(self) -> bool: ...
    def text_ahead(self, of: Callable[["Matcher"], bytes], /) -> bytes: ...


class Matcher:
    """Follows one sequence through a constraint, and gives the allowed tokens.

    Its methods raise `LogitsSpecError` once the budget is spent, or the sequence alone
    has met a limit of llguidance. An EOS does not move the matcher, since under
    `ignore_eos` generation goes on.
    """

    def __init__(
        self, compiled: SharedGrammar, table: TokenTable, budget: MaskBudget
    ) -> None:
        self._table = table
        self._budget = budget
        self._matcher = (UniqueMatcher if compiled.repeats else MovingMatcher)(compiled)
        self.has_any_layout = compiled.has_any_layout
        self.accepted: list[int] = []
        self.num_read = 0
        """For a reader of `accepted` to note how far it got. `rollback` lowers it."""
        # A forced `stop=` makes llguidance panic. Such a grammar cannot roll back.
        self._can_look_ahead = self._matcher.can_roll_back()

    def next_token_bitmask(self) -> bytes:
        """The ids that may follow."""
        bits = self._budget.run(self._matcher.compute_bitmask)
        self._raise_if_failed()
        if self._table.has_only_trailing_spaces:
            bits = self._budget.run(
                self._matcher.ask,
                lambda matcher: without_unfinished_words(matcher, bits, self._table),
            )
            self._raise_if_failed()
        return bits

    def try_accept(self, token_id: int) -> bool:
        """Whether the token is allowed. If so, the state moves past it."""
        if not 0 <= token_id < len(self._table.texts):
            return False
        # llguidance checks a token by its text, so only the mask knows of the others.
        if not self._table.texts[token_id]:
            byte, bit = divmod(token_id, 8)
            if not self.next_token_bitmask()[byte] >> bit & 1:
                return False
        moves = token_id not in self._table.eos_ids
        if moves and not self._budget.run(self._matcher.try_consume_tokens, [token_id]):
            self._raise_if_failed()
            return False
        self.accepted.append(token_id)
        return True

    def forced_bytes(self) -> bytes:
        """The text that must come next, up to a control token. It may be empty.

        Once a forced text has been too long to look ahead in, it is always empty.
        """
        if not self._can_look_ahead or self._matcher.is_error():
            return b""
        forced = self._matcher.ask(lambda matcher: matcher.compute_ff_bytes())
        if self._matcher.is_error() or len(forced) > MAX_FORCED_BYTES:
            self._can_look_ahead = False
            self._matcher.recover()
            return b""
        return forced.partition(b"\xff")[0]

    def would_accept(
        self, ids: list[int], then: Callable[["Matcher"], bool] = bool
    ) -> bool:
        """Whether these text tokens may follow, with `then` true after them."""
        if self._matcher.validate_tokens(ids) < len(ids):
            return False
        start = len(self.accepted)
        try:
            return all(map(self.try_accept, ids)) and then(self)
        finally:
            self.rollback(len(self.accepted) - start)

    def text_ahead(self, of: Callable[["Matcher"], bytes]) -> bytes:
        """What `of` gives for this matcher. A tag's would ask it for a piece."""
        return of(self)

    def is_accepting(self) -> bool:
        """Whether an EOS can follow."""
        return self._matcher.is_accepting()

    def has_ended(self) -> bool:
        """Whether only an EOS can follow."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def rollback(self, num_tokens: int) -> None:
        """Take back the last accepted tokens."""
        keep = len(self.accepted) - num_tokens
        consumed = sum(i not in self._table.eos_ids for i in self.accepted[keep:])
        del self.accepted[keep:]
        self.num_read = min(self.num_read, keep)
        if consumed:
            self._matcher.rollback(consumed)

    def _raise_if_failed(self) -> None:
        if not self._matcher.is_error():
            return
        if (cause := self._matcher.get_error()).startswith("NoExtension"):
            raise LogitsSpecError(
                "no token of this model spells what must come next. Loosen the "
                "constraint there, such as its spaces"
            )
        raise LogitsSpecError(f"{shorten(cause)}. Simplify the constraint")


def forced_token_error(token_id: int) -> LogitsSpecError:
    """The error for a token that was generated although the constraint banned it."""
    return LogitsSpecError(
        f"it does not allow token {token_id} here, which another option forced. "
        "Relax the constraint, or drop thinking_token_budget"
    )
