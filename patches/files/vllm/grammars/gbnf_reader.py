# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Reads GBNF, the notation of llama.cpp and xgrammar.

llguidance's converter is not used: it misreads some escapes, and rules that go on over
several lines.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any

from lark import Lark, Token, UnexpectedInput

from . import regex_classes
from .language.characters import ALL, Ranges, complement, intersection, union
from .language.greed import for_a_greedy_lexer
from .language.nodes import (
    ANY_CHAR,
    EMPTY,
    NOTHING,
    QUANTIFIERS,
    Native,
    Node,
    Opaque,
    Ref,
    Rules,
    alt,
    chars,
    lexeme,
    repeat,
    seq,
    text,
)
from .token_names import replace_names_with_ids

_NOTATION = r"""
start: rule+
rule: HEAD options
options: row ("|" row)*
row: item*
?item: NAME | STRING | CLASS | TOKEN | DOT | "(" options ")" | hint | repeated
hint: "(=" options ")"
repeated: item COUNT
HEAD.2: /[\w-]+(?=\s*::=)/
NAME: /[\w-]+/
STRING: /"(\\.|[^"\\])*"/s
CLASS: /\[(\\.|[^\]\\])*\]/s
TOKEN: /!?<[^<>\s]+>/
DOT: "."
COUNT: /[*+?]|\{\s*\d+\s*(,\s*\d*\s*)?\}/
%ignore /\s+|::=|#[^\n]*/
"""
_IS_GBNF = re.compile(r"(?:\s|#[^\n]*+)*+[\w-]+\s*::=")
_CHAR = re.compile(r"\\(?:x[\da-fA-F]{2}|u[\da-fA-F]{4}|U[\da-fA-F]{8}|.)|.", re.DOTALL)
_DOT_IN_A_NAME = re.compile(r"(?<=\w)\.\w")
_LONG_CODE = re.compile(r"\\\\|(?P<code>\\x[\da-fA-F]{3})")
_ESCAPES = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))


def is_gbnf(grammar: str) -> bool:
    """Whether the first rule is written with `::=`."""
    return _IS_GBNF.match(grammar) is not None


@functools.cache
def notation_parser() -> Lark:
    """The parser of GBNF itself."""
    return Lark(_NOTATION, parser="lalr")


def read_gbnf(grammar: str, named_ids: Mapping[str, int], is_standard: bool) -> Rules:
    """The grammar's rules, beginning at `root`.

    Raises `ValueError` with the line, with `is_standard` also for a part that llama.cpp
    and xgrammar read differently.
    """
    try:
        tree: Any = notation_parser().parse(grammar)
    except UnexpectedInput as e:
        raise ValueError(
            f"at line {e.line}, column {e.column}: this is not GBNF. Look for an open "
            f"quote or bracket\n{e.get_context(grammar)}"
        ) from None
    bodies: dict[str, Any] = {}
    for name, body in (rule.children for rule in tree.children):
        if bodies.setdefault(str(name), body) is not body:
            raise _error(name, "is defined twice. Join the two with |")
    if "root" not in bodies:
        raise ValueError('there is no rule "root". Name the first rule so')

    def read(part: Any) -> Node:
        if isinstance(part, Token):
            if part.type == "NAME" and part not in bodies:
                raise _error(part, "is not defined")
            if is_standard and _is_disputed(part, grammar):
                raise _error(
                    part, "is ambiguous. Use \\u for codes, and no dot in names"
                )
            return _leaf(part, named_ids)
        if part.data == "repeated":
            return repeat(read(part.children[0]), *_count(part.children[1]))
        if part.data == "hint":  # `(=...)` only speeds xgrammar up.
            return EMPTY
        inner = [read(child) for child in part.children]
        return seq(*inner) if part.data == "row" else alt(inner)

    rules = {f"rule {name}": read(body) for name, body in bodies.items()}
    return for_a_greedy_lexer({"start": Ref("rule root"), **rules}, {})


def _is_disputed(token: Token, grammar: str) -> bool:
    """Whether it is like `"\\x4e00"` or in `a.b`, which xgrammar reads as one."""
    if token.type == "DOT":
        return bool(_DOT_IN_A_NAME.match(grammar, token.start_pos or 0))
    return any(part["code"] for part in _LONG_CODE.finditer(token))


def _leaf(token: Token, named_ids: Mapping[str, int]) -> Node:
    match token.type:
        case "NAME":
            return Ref(f"rule {token}")
        case "STRING":
            spelled = _CHAR.findall(token[1:-1])
            return lexeme(text("".join(_char(each, token) for each in spelled)))
        case "CLASS":
            return lexeme(chars(_class(token)))
        case "TOKEN":
            line_ends = "\n" * ((token.line or 1) - 1)
            by_id = replace_names_with_ids(line_ends + token.lstrip("!"), named_ids)
            by_id = by_id.strip().replace("<[", "<[^" if token[0] == "!" else "<[")
            return Opaque(Native(by_id), NOTHING)
    return lexeme(ANY_CHAR)


def _class(token: Token) -> Ranges:
    is_negated = token[1] == "^"
    spelled = _CHAR.findall(token[1 + is_negated : -1])[::-1]
    spans: list[tuple[int, int]] = []
    while spelled:
        first = last = spelled.pop()
        if re.fullmatch(r"\\[dwsDWS]", first):
            spans += regex_classes.category(first[1], re.ASCII, "python", False)
            continue
        if len(spelled) > 1 and spelled[-1] == "-":
            _, last = spelled.pop(), spelled.pop()
        spans.append((ord(_char(first, token)), ord(_char(last, token))))
        if spans[-1][0] > spans[-1][1]:
            raise _error(token, "has a range that runs backwards")
    return complement(union(spans)) if is_negated else intersection(union(spans), ALL)


def _char(spelled: str, token: Token) -> str:
    if len(spelled) > 2:
        code = int(spelled[2:], 16)
        if code <= 0x10FFFF and (token.type == "CLASS" or not 0xD800 <= code <= 0xDFFF):
            return chr(code)
    elif len(spelled) == 1 or spelled[1] in _ESCAPES or not spelled[1].isalnum():
        return _ESCAPES.get(spelled[1:], spelled[-1])
    raise _error(token, f"has {spelled}, which is no character")


def _count(token: Token) -> tuple[int, int | None]:
    if token in QUANTIFIERS:
        return QUANTIFIERS[token]
    least, comma, most = map(str.strip, token[1:-1].partition(","))
    if most and int(most) < int(least):
        raise _error(token, "runs backwards")
    return int(least), int(most) if most else None if comma else int(least)


def _error(token: Token, cause: str) -> ValueError:
    place = f"at line {token.line}, column {token.column}"
    return ValueError(f"{place}: {token.value:.100} {cause}")
