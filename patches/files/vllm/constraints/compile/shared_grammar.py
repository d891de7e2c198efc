# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A grammar of llguidance, compiled once for all the sequences that follow it.

Copies of a matcher share its lexer, which builds states as they are needed. That makes
later masks cheaper. But it only grows, and past one of its limits it fails for all.
"""

import re
import threading
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from vllm.grammars.places import Places

from .json_tokens import JsonTokens

if TYPE_CHECKING:
    from llguidance import LLMatcher

_BYTES_PER_COST = 16
"""Estimated bytes for each unit of a lexer's work. Lexers that grow take 10 to 14."""
_FAST_GROWTH = 1 << 20
_MOST_MASKS_UNMEASURED = 256
_NO_TOKEN = 2**32 - 1


class Lexer:
    """A handle on the lexer that all copies of the matcher `start` share.

    `start` must be a new matcher, which nothing else may change.
    """

    def __init__(self, start: "LLMatcher", eos_ids: Collection[int]) -> None:
        self.start = start
        self.num_sequences = 0
        """How many sequences have ever used this lexer."""
        self.is_known_full = False
        allowed = int.from_bytes(start.compute_bitmask(), "little")
        for token_id in eos_ids:  # They do not pass through the lexer.
            allowed &= ~(1 << token_id)
        self._first_id = allowed.bit_length() - 1
        probe = start.deep_copy()
        if self._first_id < 0 or not probe.consume_token(self._first_id):
            self._first_id = -1
        self.can_roll_back = self._first_id >= 0 and probe.rollback(1)
        """False if the grammar has `stop=` or `max_tokens=`: a limit of llguidance."""

    def failure(self) -> "LLMatcher | None":
        """A matcher that holds the lexer's error, or None if the lexer works.

        Most methods of a matcher do not report it: they just allow no token.
        """
        probe = self.start.deep_copy()
        if self._first_id < 0 or probe.consume_token(self._first_id):
            return None
        self.is_known_full = True
        return probe


class SharedGrammar:
    """A compiled grammar and its current shared lexer. Thread-safe.

    `build` compiles the grammar to a matcher, and may take long.
    """

    repeats: tuple[Places, JsonTokens] | None = None
    """What it takes to ban repeated keys and items, if the grammar allows any."""
    has_any_layout = False
    """Whether it is JSON whose whitespace the model chooses."""
    _interval: int
    """How many masks pass between two measurements of the lexer."""
    _masks_to_skip: int

    def __init__(
        self,
        build: Callable[[], "LLMatcher"],
        eos_ids: Collection[int],
        first: "LLMatcher",
    ) -> None:
        self._build, self._eos_ids = build, eos_ids
        self._lock = threading.Lock()
        self.on_change: Callable[[SharedGrammar], None] | None = None
        """Called when `lexer_bytes` has changed, or `lexer` is found to be full."""
        self._share(Lexer(first, eos_ids))

    def new_lexer(self) -> Lexer:
        """A newly compiled lexer, which no other sequence gets."""
        return Lexer(self._build(), self._eos_ids)

    def usable_lexer(self) -> Lexer:
        """The shared lexer, which is first replaced if it is full."""
        with self._lock:
            if self.lexer.failure():
                self._share(self.new_lexer())
                self.report()
            return self.lexer

    def note_mask(self, lexer: Lexer, matcher: "LLMatcher") -> None:
        """Count a mask, and now and then measure the lexer's size.

        The faster the lexer grows, the more often it is measured.
        """
        self._masks_to_skip -= 1
        if self._masks_to_skip > 0 or self.on_change is None or lexer is not self.lexer:
            return
        growth = max(0, _lexer_bytes(matcher) - self.lexer_bytes)
        interval = self._interval // 2 if growth > _FAST_GROWTH else self._interval * 2
        self._interval = min(max(interval, 1), _MOST_MASKS_UNMEASURED)
        self._masks_to_skip = self._interval
        if growth:
            self.lexer_bytes += growth
            self.report()

    def report(self) -> None:
        """Tell the grammar's cache, if any, that the lexer has grown or is full."""
        if self.on_change is not None:
            self.on_change(self)

    def _share(self, lexer: Lexer) -> None:
        self.lexer = lexer
        self.lexer_bytes = _lexer_bytes(lexer.start)
        self._interval = self._masks_to_skip = 1


def error_of(matcher: "LLMatcher") -> str:
    """The matcher's error, without the state and the grammar that follow it."""
    return matcher.get_error().partition("\n<state>")[0]


def _lexer_bytes(matcher: "LLMatcher") -> int:
    """The lexer's rough size as of the matcher's last mask; the same on every rank.

    In Python, llguidance gives its counters only with an error.
    """
    probe = matcher.deep_copy()
    probe.consume_token(_NO_TOKEN)
    found = re.search(r'\n  "lexer_cost": (\d+)', probe.get_error())
    return _BYTES_PER_COST * int(found[1]) if found else 0
