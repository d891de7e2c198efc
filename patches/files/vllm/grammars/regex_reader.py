# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Reads a regex with the parser of Python's `re`, so that it keeps its meaning."""

import re
from dataclasses import dataclass, replace
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

from . import regex_classes
from .language.characters import ALL, Ranges, complement, intersection, union
from .language.dead_ends import unless_empty
from .language.look_ahead import Ahead, End
from .language.nodes import (
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Node,
    Text,
    alt,
    chars,
    optional,
    repeat,
    seq,
    text,
)
from .memos import memo
from .regex_assertions import Boundary, Start, without_assertions
from .regex_classes import Dialect

# Spellings from JavaScript or Rust that Python lacks, and the brackets of a class.
_OTHER_SPELLINGS = re.compile(
    r"""
      (?P<property> \\[pP] (?: \{[^{}]*\} | [A-Z] ) )
    | \\[ux] \{ (?P<code> [0-9A-Fa-f]{1,6} ) \}
    | (?P<named> \(\?< (?![=!]) )
    | (?P<posix> \[:\^?[a-z]+:\] )
    | (?P<operation> (?:&&|--|~~) (?=\[) )
    | (?P<dash> \\[dwsDWS] ) - (?!\])
    | (?P<open> \[ \^? \]? )
    | \\. | \]
    """,
    re.VERBOSE | re.DOTALL,
)
# By the parser's name for it: what to call it, a regex that finds it, and the remedy.
_UNSUPPORTED = {
    "GROUPREF": ("a back-reference", r"\\[1-9]|\(\?P=", "List the cases with |"),
    "GROUPREF_EXISTS": ("a conditional group", r"\(\?\(", "List the cases with |"),
    "ATOMIC_GROUP": ("an atomic group", r"\(\?>", "Use (?:...)"),
    "POSSESSIVE_REPEAT": ("a possessive repeat", r"[*+?}]\+", "Remove the +"),
    "BEHIND": ("a look-behind", r"\(\?<[=!]", "Match the characters before it"),
    "AT_NON_BOUNDARY": (r"\B", r"\\B", "Match the characters around it"),
}
# Flags, look-around and other groups, properties, word boundaries, and `{,n}`.
_NOT_FOR_XGRAMMAR = re.compile(r"(?P<lacked>\(\?(?!:|<\w)|\\[pPbB]|\{,)|\\.")


def stock_dialect(pattern: str) -> Dialect:
    """The dialect of a standard field's pattern.

    Stock gives one that xgrammar cannot read to llguidance, where `\\w` is not ASCII.
    """
    is_lacked = any(part["lacked"] for part in _NOT_FOR_XGRAMMAR.finditer(pattern))
    return "python" if is_lacked else "xgrammar"


def whole_match(pattern: str, dialect: Dialect = "python", flags: int = 0) -> Node:
    """A regex for the texts that `re.fullmatch` accepts with this pattern.

    Raises `ValueError` with the place, for a pattern that is wrong or unsupported.
    """
    return unless_empty(
        without_assertions(read(pattern, dialect, flags=flags), pattern)
    )


@memo
def containing_a_match(pattern: str, is_wide: bool) -> Node:
    """A regex for the strings that a schema's `pattern` accepts.

    They are those that all validators accept, or with `is_wide` that any does.
    """
    regex = seq(ANY_TEXT, read(pattern, "json_schema", is_wide), ANY_TEXT)
    return without_assertions(regex, pattern)


def read(
    pattern: str, dialect: Dialect = "python", is_wide: bool = False, flags: int = 0
) -> Node:
    """The pattern as nodes, anchors and look-ahead included. Raises `ValueError`."""
    try:
        parsed = _parser.parse(in_pythons_spelling(pattern), flags)
    except (re.error, OverflowError) as e:
        raise ValueError(str(e)) from None
    return _Reader(pattern, dialect, is_wide, parsed.state.flags).sequence(parsed)


def in_pythons_spelling(pattern: str) -> str:
    """The pattern with `\\p{L}`, `[\\w-.]` and the like spelled as `re` takes them."""
    in_class = False

    def respell(found: re.Match[str]) -> str:
        nonlocal in_class
        if (found["posix"] or found["operation"]) and in_class:
            raise ValueError(
                f"{found[0]:.40} at position {found.start()} is no class in Python. "
                "List the characters, as in [a-z]"
            )
        if found["property"]:
            spans = regex_classes.unicode_property(found[0])
            listed = "".join(rf"\U{a:08x}-\U{b:08x}" for a, b in spans)
            return listed if in_class else f"[{listed}]"
        if found["dash"]:
            return rf"{found['dash']}\-"
        if found["code"]:
            return rf"\U{int(found['code'], 16):08x}"
        if found["named"] and not in_class:
            return "(?P<"
        if found["open"]:
            in_class = not (in_class and found[0].endswith("]"))
        elif found[0] == "]":
            in_class = False
        return r"\Z" if found[0] == r"\z" else found[0]

    flags_first = re.sub(r"^\^(\(\?[ims]+\))", r"\1^", pattern)
    return _OTHER_SPELLINGS.sub(respell, flags_first)


@memo
def _in_any_case(code: int, flags: int) -> Node:
    """A regex for one character under `re.IGNORECASE`, which takes long to find."""
    return chars(_Reader("", "python", False, flags).members(_parser.LITERAL, code))


@dataclass(frozen=True)
class _Reader:
    pattern: str
    dialect: Dialect
    is_wide: bool
    flags: int

    def sequence(self, parsed: Any) -> Node:
        parts: list[Node | list[str]] = []
        for operator, value in parsed:
            node = self._item(operator, value)
            if not isinstance(node, Text):
                parts.append(node)
            elif parts and isinstance(parts[-1], list):
                parts[-1].append(node.text)
            else:
                parts.append([node.text])
        return seq(*(text("".join(p)) if isinstance(p, list) else p for p in parts))

    def _item(self, operator: Any, value: Any) -> Node:
        match name := operator.name:
            case "LITERAL" if not self.flags & re.IGNORECASE:
                return NOTHING if 0xD800 <= value <= 0xDFFF else Text(chr(value))
            case "LITERAL":
                return _in_any_case(value, self.flags)
            case "NOT_LITERAL" | "IN":
                return chars(self.members(operator, value))
            case "ANY":
                return chars(regex_classes.dot(self.flags, self.dialect, self.is_wide))
            case "BRANCH":
                return alt(map(self.sequence, value[1]))
            case "SUBPATTERN":
                _, added, removed, inner = value
                flags = self.flags & ~re.ASCII if added & re.UNICODE else self.flags
                return replace(self, flags=(flags | added) & ~removed).sequence(inner)
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, inner = value
                most = None if most is _parser.MAXREPEAT else most
                return repeat(self.sequence(inner), least, most, name == "MIN_REPEAT")
            case "ASSERT" | "ASSERT_NOT" if value[0] > 0:
                is_wanted = name == "ASSERT"
                reader = replace(self, is_wide=self.is_wide == is_wanted)
                return Ahead(seq(reader.sequence(value[1]), ANY_TEXT), is_wanted)
            case "ASSERT" | "ASSERT_NOT":
                raise self._unsupported("BEHIND")
            case "AT":
                return self._anchor(value.name)
            case "FAILURE":
                return NOTHING
        raise self._unsupported(name)

    def _anchor(self, name: str) -> Node:
        is_per_line = bool(self.flags & re.MULTILINE)
        match name:
            case "AT_BEGINNING" | "AT_BEGINNING_STRING":
                return Start(is_per_line and name == "AT_BEGINNING")
            case "AT_END" if is_per_line:
                return Ahead(optional(seq(Text("\n"), ANY_TEXT)), True)
            case "AT_END" if self.dialect != "json_schema" or self.is_wide:
                return End(optional(Text("\n")))
            case "AT_END" | "AT_END_STRING":
                return End(EMPTY)
            case "AT_BOUNDARY":
                word = regex_classes.category(
                    "w", self.flags, self.dialect, self.is_wide
                )
                return Boundary(chars(word))
        raise self._unsupported(name)

    def members(self, operator: Any, value: Any) -> Ranges:
        """The characters of a class, or of a literal."""
        members = value if operator.name == "IN" else [(_parser.LITERAL, value)]
        is_negated = operator.name == "NOT_LITERAL" or members[0][0].name == "NEGATE"
        spans: list[tuple[int, int]] = []
        letters = set()
        for kind, member in members:
            if kind.name == "CATEGORY":
                letter = member.name.rpartition("_")[2][0]
                letter = letter if "_NOT_" in member.name else letter.lower()
                letters.add(letter)
                if letter.swapcase() in letters:  # All readers agree on `[\w\W]`.
                    spans += ALL
                is_wide = self.is_wide != is_negated
                spans += regex_classes.category(
                    letter, self.flags, self.dialect, is_wide
                )
            elif kind.name != "NEGATE":
                spans.append(member if kind.name == "RANGE" else (member, member))
        ranges = (
            complement(union(spans)) if is_negated else intersection(union(spans), ALL)
        )
        if not self.flags & re.IGNORECASE:
            return ranges
        alone = _parser.SubPattern(_parser.State(), [(operator, value)])
        matcher = _compiler.compile(
            alone, re.IGNORECASE | (self.flags & re.ASCII or re.UNICODE)
        )
        return regex_classes.in_any_case(ranges, matcher)

    def _unsupported(self, name: str) -> ValueError:
        what, spelling, remedy = _UNSUPPORTED[name]
        found = re.search(spelling, self.pattern)
        place = f" at position {found.start()}" if found else ""
        return ValueError(f"{what}{place} cannot be enforced. {remedy}")
