# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A matcher that does not fail for what other sequences did to its lexer."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from ..compile.shared_grammar import Lexer, SharedGrammar, error_of
from .mask_budget import charged_seconds, refund_since

if TYPE_CHECKING:
    from llguidance import LLMatcher

_Result = TypeVar("_Result")

_TOKENS_PER_MASK = 64
"""How many tokens a quick replay consumes between masks. Each mask renews the work that
the lexer may do.
"""


class MovingMatcher:
    """Has the methods of `LLMatcher`, for one sequence.

    When the shared lexer is full, it moves to a new one and replays its tokens. So it
    meets a limit only if it would with a lexer of its own.
    """

    _matcher: "LLMatcher"
    _checkpoint: tuple[int, "LLMatcher"]
    """A number of tokens, and the state after them."""

    def __init__(self, grammar: SharedGrammar) -> None:
        self._grammar = grammar
        self._tokens: list[int] = []
        self._has_moved = self._is_stuck = False
        self._join(grammar.lexer)

    def ask(self, question: Callable[["LLMatcher"], _Result]) -> _Result:
        """`question(matcher)`. The question must not change the matcher's tokens."""
        return self._checked(question, question(self._matcher))

    def compute_bitmask(self) -> bytes:
        return self._mask(lambda matcher: matcher.compute_bitmask())

    def unsafe_compute_mask_ptr(self, pointer: int, size: int) -> None:
        self._mask(lambda matcher: matcher.unsafe_compute_mask_ptr(pointer, size))

    def compute_ff_tokens(self) -> list[int]:
        return self.ask(lambda matcher: matcher.compute_ff_tokens())

    def validate_tokens(self, tokens: list[int]) -> int:
        count = self._matcher.validate_tokens(tokens)
        if count < len(tokens):
            return self._checked(lambda matcher: matcher.validate_tokens(tokens), count)
        return count

    def try_consume_tokens(self, tokens: list[int]) -> int:
        count = self._matcher.try_consume_tokens(tokens)
        if count < len(tokens):
            count = self._checked(lambda new: new.try_consume_tokens(tokens), count)
        self._tokens += tokens[:count]
        return count

    def rollback(self, num_tokens: int) -> bool:
        del self._tokens[len(self._tokens) - num_tokens :]
        if self._checkpoint[0] > len(self._tokens):
            self._checkpoint = (0, self._lexer.start)
        if not self._matcher.rollback(num_tokens) and not self._is_stuck:
            self.recover()
        return not self.is_error()

    def reset(self) -> bool:
        return self.rollback(len(self._tokens))

    def recover(self) -> None:
        """Return to the state after the last token, which also clears an error."""
        count, state = self._checkpoint
        self._is_stuck = False
        self._matcher = state.deep_copy()
        self._matcher.try_consume_tokens(self._tokens[count:])
        self._checked(lambda matcher: None, None)
        if not self.is_error():
            self._checkpoint = (len(self._tokens), self._matcher.deep_copy())

    def can_roll_back(self) -> bool:
        """Whether llguidance can roll back, so that `rollback` needs no replay."""
        return self._lexer.can_roll_back

    def is_accepting(self) -> bool:
        return self.ask(lambda matcher: matcher.is_accepting())

    def is_stopped(self) -> bool:
        return self._matcher.is_stopped()

    def is_error(self) -> bool:
        return self._matcher.is_error()

    def get_error(self) -> str:
        return error_of(self._matcher)

    def _mask(self, compute: Callable[["LLMatcher"], _Result]) -> _Result:
        result = compute(self._matcher)
        if self._matcher.is_error():
            result = self._checked(compute, result)
        self._grammar.note_mask(self._lexer, self._matcher)
        return result

    def _checked(
        self, work: Callable[["LLMatcher"], _Result], result: _Result
    ) -> _Result:
        """`result`; or if the lexer is full, what `work` returns on another lexer."""
        if self._is_stuck or (failure := self._lexer.failure()) is None:
            return result
        start, was_shared = charged_seconds(), self._lexer.num_sequences > 1
        attempts = [(self._grammar.usable_lexer, _TOKENS_PER_MASK)]
        if was_shared or self._has_moved:  # Last, all as it would have gone alone.
            attempts.append((self._grammar.new_lexer, 1))
        self._has_moved = True
        for find_lexer, tokens_per_mask in attempts:
            self._join(find_lexer())
            for at in range(0, len(self._tokens), tokens_per_mask):
                self._matcher.compute_bitmask()
                self._matcher.try_consume_tokens(
                    self._tokens[at : at + tokens_per_mask]
                )
            result = work(self._matcher)
            if (failure := self._lexer.failure()) is None:
                if was_shared:
                    refund_since(start)
                return result
        self._matcher, self._is_stuck = failure, True
        self._grammar.report()
        return result

    def _join(self, lexer: Lexer) -> None:
        lexer.num_sequences += 1
        self._lexer = lexer
        self._matcher = lexer.start.deep_copy()
        self._checkpoint = (0, lexer.start)
