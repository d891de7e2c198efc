# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Compiles every kind of constraint to a matcher of llguidance.

`dialects` is imported late, as an engine that gets translations needs none of it.
"""

import threading
import time
from functools import cached_property, partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from vllm.grammars import memos
from vllm.grammars.constraint import Constraint
from vllm.grammars.language.characters import (
    ALL,
    Ranges,
    intersection,
    ranges_of,
    union,
)
from vllm.grammars.language.dead_ends import Alphabet
from vllm.vocab.token_table import TokenTable

from ...plain_data import to_json
from ..json_tokens import JsonTokens
from ..shared_grammar import SharedGrammar, error_of
from ..translation import Rewritten, Translation
from . import Library

_MAX_PARSER_ITEMS, _MAX_LEXER_FUEL = 2_000_000, 4_000_000
"""llguidance's limits on the work for one mask. Its defaults would fail a large schema,
or a grammar that is read character by character, midway. The request's budget bounds
the time instead.
"""
_MAX_LEXER_STATES = 250_000
_BYTES_PER_CHARACTER = 64
_BYTES_PER_SECOND = 512 << 20
"""The size that a second of compiling a `%json` is taken to produce. Its text does not
show its size: each item gets a rule.
"""


class LLGuidance(Library):
    def __init__(self, table: TokenTable) -> None:
        super().__init__(table)
        self._lock = threading.Lock()
        """Or each of a burst of first requests would build the tables."""

    def prepare(self) -> None:
        from vllm.grammars import dialects

        _ = self._tokenizer, self.alphabet
        dialects.prepare()

    def prepare_masks(self) -> None:
        """Build the tables that `build` may need, so that it can run in a step."""
        with self._lock:
            _ = self._tokenizer, self._json_tokens

    def build(self, source: Constraint | Translation) -> tuple[SharedGrammar, int]:
        if isinstance(source, Constraint):
            rewritten = self.rewrite(source)
        else:
            rewritten = source.unpack()
        with self._lock:
            _ = self._tokenizer
            repeats = rewritten.places and (rewritten.places, self._json_tokens)
        start, grammar = time.thread_time(), self.compile(rewritten.text, source.kind)
        seconds = time.thread_time() - start if "%json" in rewritten.text else 0
        grammar.repeats, grammar.has_any_layout = repeats, rewritten.has_any_layout
        size = _BYTES_PER_CHARACTER * len(rewritten.text) + _BYTES_PER_SECOND * seconds
        return grammar, int(size)

    def try_out(self, job: Constraint) -> bytes:
        """The data of the constraint's `Translation`."""
        rewritten = self.rewrite(job)
        self.compile(rewritten.text, job.kind)
        return rewritten.pack(job.key)

    def rewrite(self, constraint: Constraint) -> Rewritten:
        """The constraint in llguidance's dialect. Raises `ValueError`."""
        from vllm.grammars import dialects

        with memos.bounded():
            text, places = dialects.to_llguidance(
                constraint, self.table.named_ids, self.alphabet, to_json
            )
        return Rewritten(text, places, constraint.has_any_layout)

    def compile(self, text: str, kind: str) -> SharedGrammar:
        """The grammar of a `Rewritten`'s text. Raises `ValueError`."""
        first = self._new_matcher(text)
        grammar = SharedGrammar(
            partial(self._new_matcher, text), self.table.eos_ids, first
        )
        if first.is_error():  # An empty language shows only in the first mask.
            from vllm.grammars import dialects

            cause = error_of(first)
            raise ValueError(
                dialects.explain_llguidance_error(cause, kind == "grammar")
            )
        return grammar

    def _new_matcher(self, text: str) -> LLMatcher:
        limits = LLParserLimits(
            max_items_in_row=_MAX_PARSER_ITEMS,
            step_max_items=_MAX_PARSER_ITEMS,
            step_lexer_fuel=_MAX_LEXER_FUEL,
            max_lexer_states=_MAX_LEXER_STATES,
        )
        return LLMatcher(self._tokenizer, text, log_level=0, limits=limits)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        wrapper = TokenizerWrapper(_GuidanceTokens(self.table))
        return LLTokenizer(wrapper, eos_token=self.table.eos_ids)

    @cached_property
    def _json_tokens(self) -> JsonTokens:
        return JsonTokens(self.table.texts)

    @cached_property
    def alphabet(self) -> Alphabet:
        return Alphabet(_characters(self.table.texts))


def _characters(texts: list[bytes]) -> Ranges:
    """The characters that some token contains, or that one-byte tokens can spell."""
    singles = {text[0] for text in texts if len(text) == 1}
    if singles.issuperset(range(0x80, 0xC0)):
        # Then only the first byte can be missing, and few tokens have that alone.
        ascii_only = [(byte, byte) for byte in singles if byte < 0x80]
        return intersection(union(ascii_only, [(0x80, 0x10FFFF)]), ALL)
    return ranges_of(b"\xff".join(texts).decode(errors="ignore"))


class _GuidanceTokens:
    """A token table in the form that llguidance's `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, table: TokenTable) -> None:
        self.eos_token_id = table.eos_ids[0]
        self.special_token_ids = table.eos_ids
        self.tokens = list(table.texts)
        for i in table.eos_ids:
            self.tokens[i] = f"<eos {i}>".encode()
        self._byte_ids = {t[0]: i for i, t in enumerate(table.texts) if len(t) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """The text as one-byte tokens. Any tokenization will do: none is forced."""
        return [self._byte_ids[byte] for byte in text if byte in self._byte_ids]


LIBRARY = LLGuidance
