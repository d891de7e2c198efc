# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The sets of characters that `\\d`, `.` and the like match, as `re` has them."""

import array
import functools
import re
from typing import Any, Literal

from .language.characters import (
    ALL,
    Ranges,
    complement,
    difference,
    intersection,
    ranges_of,
    union,
)

Dialect = Literal["python", "json_schema", "xgrammar"]
"""How a pattern is read: as by Python, or also as by JavaScript or by xgrammar."""

_JAVASCRIPT_LINE_ENDS = ranges_of("\n\r\u2028\u2029")
_END_OF_CASES, _END_OF_LETTERS = 0x20000, 0x40000
"""Unicode has none from these code points on, so a search can stop there."""


def category(letter: str, flags: int, dialect: Dialect, is_wide: bool) -> Ranges:
    """The characters of `\\d`, `\\w`, `\\s` or their capitals, by the letter.

    Where Python and the dialect's other reader differ, they are those that both
    match, or with `is_wide` that either does. `\\d` is narrowed to ASCII in the same
    way for Python, since nobody means it to be Tamil digits.
    """
    if letter.isupper():
        return complement(category(letter.lower(), flags, dialect, not is_wide))
    source = rf"\{letter}"
    is_disputed = letter == "d" or (letter == "w" and dialect != "python")
    if flags & re.ASCII or (is_disputed and not is_wide):
        return _matched(re, f"(?a:{source})", 128)
    found = _matched(re, source, _END_OF_LETTERS)
    if letter == "s" and dialect != "python":
        if is_wide:
            return union(found, ranges_of("\ufeff"))
        return difference(found, ranges_of("\x1c\x1d\x1e\x1f\x85"))
    return found


def dot(flags: int, dialect: Dialect, is_wide: bool) -> Ranges:
    """The characters that `.` matches."""
    if flags & re.DOTALL:
        return ALL
    if dialect == "json_schema" and not is_wide:
        return complement(_JAVASCRIPT_LINE_ENDS)
    return complement(ranges_of("\n"))


def in_any_case(ranges: Ranges, matcher: re.Pattern[str]) -> Ranges:
    """The set under `re.IGNORECASE`. `matcher` decides on each character with cases."""
    cased, cased_ranges = _cased()
    return union(
        difference(ranges, cased_ranges), ranges_of("".join(matcher.findall(cased)))
    )


def unicode_property(source: str) -> Ranges:
    """The set of an escape such as `\\p{L}`. Raises `ValueError` for an unknown one."""
    import regex

    try:
        return _matched(regex, source)
    except regex.error:
        raise ValueError(f"{source:.60} is not a property of Unicode") from None


@functools.lru_cache(64)
def _matched(engine: Any, source: str, end: int = 0x110000) -> Ranges:
    runs = engine.finditer(f"{source}+", _code_points(end))
    return intersection(tuple((run.start(), run.end() - 1) for run in runs), ALL)


def _code_points(end: int) -> str:
    return array.array("I", range(end)).tobytes().decode("utf-32", "surrogatepass")


@functools.cache
def _cased() -> tuple[str, Ranges]:
    found = "".join(c for c in _code_points(_END_OF_CASES) if c.lower() != c.upper())
    return found, ranges_of(found)
