# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Compiles constraints with the library that will enforce them."""

import json
import re
from functools import cached_property
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache

from ..spec import LogitsSpecError, shorten
from .constraint import Constraint, Kind, Library
from .language.dead_ends import Alphabet
from .token_table import TokenTable

if TYPE_CHECKING:
    import llguidance
    import lmformatenforcer
    import outlines_core

MAX_COMPILED = 128
_MAX_PARSER_ITEMS, _MAX_LEXER_FUEL = 2_000_000, 4_000_000
"""For one mask. llguidance's own limits would fail a large schema, or a grammar that is
read character by character, midway. The request's budget bounds the time instead."""


class Compiler:
    """Holds one tokenizer's tables, and the most recently used constraints."""

    def __init__(self, table: TokenTable) -> None:
        self.table = table
        self.compiled: LRUCache[bytes, object] = LRUCache(MAX_COMPILED)

    def prepare(self, library: Library) -> None:
        """Import `library` and build what its constraints share."""
        if library == "llguidance":
            from . import dialects

            _ = self._guidance_tokenizer, self._alphabet
            dialects.prepare()
        elif library == "outlines":
            _ = self._outlines_vocabulary
        else:
            import lmformatenforcer  # noqa: F401

    def compile(self, constraint: Constraint) -> object:
        """`compile_anew`'s result, from the cache if it is there. For one thread."""
        key = constraint.key
        if key not in self.compiled:
            self.compiled[key] = self.compile_anew(constraint)
        return self.compiled[key]

    def compile_anew(self, constraint: Constraint) -> object:
        """The library's own object, which sequences share and must not change.

        Raises `LogitsSpecError` with the cause, and its position where that is known.
        After `prepare`, several threads may call it.
        """
        try:
            return self._build(constraint)
        except MemoryError:
            raise
        except Exception as e:
            cause = _locate_syntax_error(constraint) or str(e)
            raise LogitsSpecError(
                f"cannot compile the {constraint.kind}: "
                + shorten(cause or type(e).__name__)
            ) from None

    def _build(self, constraint: Constraint) -> object:
        if constraint.library == "llguidance":
            return self._guidance_matcher(constraint)
        if constraint.library == "outlines":
            return self._outlines_index(constraint.kind, constraint.text)
        return _enforcer_input(constraint.kind, constraint.text)

    @cached_property
    def _guidance_tokenizer(self) -> "llguidance.LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        wrapper = TokenizerWrapper(_GuidanceTokens(self.table))
        return LLTokenizer(wrapper, eos_token=self.table.eos_ids)

    def _guidance_matcher(self, constraint: Constraint) -> "llguidance.LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        from . import dialects  # Its libraries would slow every engine's start.

        grammar = dialects.to_llguidance(
            constraint, self.table.named_ids, self._alphabet
        )
        limits = LLParserLimits(
            max_items_in_row=_MAX_PARSER_ITEMS,
            step_max_items=_MAX_PARSER_ITEMS,
            step_lexer_fuel=_MAX_LEXER_FUEL,
            verbose_errors=False,
        )
        matcher = LLMatcher(
            self._guidance_tokenizer, grammar, log_level=0, limits=limits
        )
        matcher.compute_bitmask()  # An empty language shows only here.
        if matcher.is_error():
            is_grammar = constraint.kind == "grammar"
            raise ValueError(
                dialects.explain_llguidance_error(matcher.get_error(), is_grammar)
            )
        return matcher

    @cached_property
    def _alphabet(self) -> Alphabet:
        return Alphabet(self.table.characters())

    @cached_property
    def _outlines_vocabulary(self) -> "outlines_core.Vocabulary":
        from outlines_core import Vocabulary

        ids_of: dict[bytes, list[int]] = {}
        for i, text in enumerate(self.table.texts):
            if text:
                ids_of.setdefault(text, []).append(i)
        return Vocabulary(self.table.eos_ids[0], ids_of)

    def _outlines_index(self, kind: Kind, text: str) -> "outlines_core.Index":
        from outlines_core import Index, json_schema

        if kind == "json_schema":
            text = json_schema.build_regex_from_schema(text)
        return Index(text, self._outlines_vocabulary)


def _locate_syntax_error(constraint: Constraint) -> str | None:
    """A syntax error with its position, where the library's message lacks that."""
    if constraint.library == "llguidance":
        return None
    if constraint.kind == "json_schema":
        from jsonschema import Draft202012Validator, SchemaError
        from jsonschema.validators import validator_for

        schema = json.loads(constraint.text)
        try:
            validator_for(schema, default=Draft202012Validator).check_schema(schema)
        except SchemaError as e:
            return f"at {e.json_path}: {e.message}"
    elif constraint.kind == "regex":
        try:
            re.compile(constraint.text)
        except re.error as e:
            return str(e)
    return None


def _enforcer_input(
    kind: Kind, text: str
) -> "lmformatenforcer.RegexParser | dict[str, Any]":
    """A regex's parser, or a checked schema: its parser has state, so is not shared."""
    from lmformatenforcer import JsonSchemaParser, RegexParser

    if kind == "regex":
        return RegexParser(text)
    schema = json.loads(text)
    JsonSchemaParser(schema)
    return schema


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
