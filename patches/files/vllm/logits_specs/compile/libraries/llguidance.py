# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Compiles every kind of constraint to a matcher of llguidance."""

from functools import cached_property

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ...token_table import TokenTable
from .. import dialects
from ..constraint import Constraint
from ..language.characters import ALL, Ranges, intersection, ranges_of, union
from ..language.dead_ends import Alphabet
from . import Library

_MAX_PARSER_ITEMS, _MAX_LEXER_FUEL = 2_000_000, 4_000_000
"""For one mask. llguidance's own limits would fail a large schema, or a grammar that is
read character by character, midway. The request's budget bounds the time instead."""


class LLGuidance(Library):
    def prepare(self) -> None:
        _ = self._tokenizer, self._alphabet
        dialects.prepare()

    def build(self, constraint: Constraint) -> LLMatcher:
        grammar = dialects.to_llguidance(
            constraint, self.table.named_ids, self._alphabet
        )
        limits = LLParserLimits(
            max_items_in_row=_MAX_PARSER_ITEMS,
            step_max_items=_MAX_PARSER_ITEMS,
            step_lexer_fuel=_MAX_LEXER_FUEL,
            verbose_errors=False,
        )
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # An empty language shows only here.
        if matcher.is_error():
            is_grammar = constraint.kind == "grammar"
            raise ValueError(
                dialects.explain_llguidance_error(matcher.get_error(), is_grammar)
            )
        return matcher

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        wrapper = TokenizerWrapper(_GuidanceTokens(self.table))
        return LLTokenizer(wrapper, eos_token=self.table.eos_ids)

    @cached_property
    def _alphabet(self) -> Alphabet:
        return Alphabet(_characters(self.table.texts))


def _characters(texts: list[bytes]) -> Ranges:
    """Those that some token has, and those that single bytes can spell."""
    singles = {text[0] for text in texts if len(text) == 1}
    if singles.issuperset(range(0x80, 0xC0)):
        # Then only the first byte can be missing, and few tokens have that alone.
        ascii_only = [(byte, byte) for byte in singles if byte < 0x80]
        return intersection(union(ascii_only, [(0x80, 0x10FFFF)]), ALL)
    return ranges_of(b"\xff".join(texts).decode(errors="ignore"))


class _GuidanceTokens:
    """What llguidance's `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, table: TokenTable) -> None:
        self.eos_token_id = table.eos_ids[0]
        self.special_token_ids = table.eos_ids
        self.tokens = list(table.texts)
        for i in table.eos_ids:
            self.tokens[i] = f"<eos {i}>".encode()
        self._byte_ids = {t[0]: i for i, t in enumerate(table.texts) if len(t) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """Any tokenization will do, as none is forced."""
        return [self._byte_ids[byte] for byte in text if byte in self._byte_ids]


LIBRARY = LLGuidance
