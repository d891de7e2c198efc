# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Removes the parts of a language that no output could complete."""

import functools
from collections import defaultdict
from types import SimpleNamespace
from typing import TYPE_CHECKING

from ..memos import memo
from .automata import has_a_match
from .characters import Ranges, complement, intersection
from .nodes import (
    NOTHING,
    Alt,
    Both,
    Chars,
    Lexeme,
    Node,
    Ref,
    Repeat,
    Rules,
    Text,
    both,
    chars,
    children,
    descendants,
    repeat,
    rewriter,
    with_children,
)
from .writer import write_grammar

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_MOST_CHARS_TO_LIST = 200_000
"""A tokenizer that can write more has byte tokens, and lacks only rare characters."""


def without_dead_ends(rules: Rules) -> Rules:
    """The rules, with each that can never end, and every use of it, as `NOTHING`."""
    ending: set[str] = set()
    waiting_for: defaultdict[str, set[str]] = defaultdict(set)

    def can_end(node: Node, rule: str) -> bool:
        if type(node) is Lexeme or (type(node) is Repeat and not node.least):
            return True
        if type(node) is Ref:
            if node.name not in ending:
                waiting_for[node.name].add(rule)
            return node.name in ending
        is_choice = type(node) is Alt
        for child in children(node):
            if can_end(child, rule) == is_choice:
                return is_choice
        return not is_choice

    waiting = list(rules)
    while waiting:
        if (name := waiting.pop()) not in ending and can_end(rules[name], name):
            ending.add(name)
            waiting += waiting_for.pop(name, ())
    if len(ending) == len(rules):
        return rules

    def cut(node: Node) -> Node | None:
        if isinstance(node, Ref) and node.name not in ending:
            return NOTHING
        return node if isinstance(node, Lexeme) else None

    rewrite = rewriter(cut)
    return {name: rewrite(body) for name, body in rules.items()}


class Alphabet:
    """The characters that a tokenizer can write."""

    def __init__(self, ranges: Ranges) -> None:
        self._ranges = ranges
        count = sum(high - low + 1 for low, high in ranges)
        self._any_text = repeat(chars(ranges)) if count < _MOST_CHARS_TO_LIST else None
        self._missing = complement(ranges)
        self.has_char = functools.lru_cache(1 << 16)(self._has_char)

    def has_all_from(self, first: str) -> bool:
        """Whether the tokenizer can write `first` and every character above it."""
        return all(high < ord(first) for _, high in self._missing)

    def _has_char(self, char: str) -> bool:
        return not any(low <= ord(char) <= high for low, high in self._missing)

    def restrict(self, rules: Rules) -> Rules:
        """The rules without the parts that need a character which no token has.

        A class stays whole if any of its characters can be written, since llguidance is
        quickest on the usual classes.
        """

        def change(node: Node) -> Node | None:
            if isinstance(node, Text):
                return node if all(map(self.has_char, set(node.text))) else NOTHING
            if isinstance(node, Chars):
                has_one = self.has_char(chr(node.ranges[0][1]))
                has_one = has_one or bool(intersection(node.ranges, self._ranges))
                return node if has_one else NOTHING
            if isinstance(node, Both) and self._any_text:
                inner = with_children(node, tuple(map(rewrite, children(node))))
                return unless_empty(both([inner, self._any_text]))
            return None

        rewrite = rewriter(change)
        return {name: rewrite(body) for name, body in rules.items()}


def unless_empty(regex: Node) -> Node:
    """The regex, or `NOTHING` if no text matches it."""
    # Asking llguidance takes milliseconds, and a schema may need it hundreds of times.
    if isinstance(regex, Both) and (is_matched := has_a_match(regex)) is not None:
        return regex if is_matched else NOTHING
    if not any(isinstance(node, Both) for node in descendants(regex)):
        return regex
    return NOTHING if _first_error(regex).startswith("NoExtension") else regex


def surely_matches(regex: Node) -> bool:
    """Whether llguidance finds a text that matches, within its limits on the search."""
    return regex is not NOTHING and not _first_error(regex)


def _first_error(regex: Node) -> str:
    """The error that llguidance gives for the regex's first mask, or an empty text."""
    return _first_error_of(write_grammar({"start": Lexeme(regex)}))


@memo
def _first_error_of(grammar: str) -> str:
    matcher = byte_matcher(grammar)
    matcher.compute_bitmask()
    return matcher.get_error()


@functools.cache
def _byte_tokenizer() -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    class Bytes(SimpleNamespace):
        def __call__(self, text: bytes) -> list[int]:
            return list(text)

    tokens = [*(bytes([byte]) for byte in range(256)), b"<eos>"]
    table = Bytes(tokens=tokens, eos_token_id=256, bos_token_id=None)
    return LLTokenizer(TokenizerWrapper(table), slices=[])


def byte_matcher(grammar: str) -> "LLMatcher":
    """A new matcher for the grammar, whose ids are the 256 bytes and then EOS."""
    from llguidance import LLMatcher, LLParserLimits

    grammar += '\n%llguidance {"no_forcing": true}'
    limits = LLParserLimits(precompute_large_lexemes=False, verbose_errors=False)
    return LLMatcher(_byte_tokenizer(), grammar, log_level=0, limits=limits)
