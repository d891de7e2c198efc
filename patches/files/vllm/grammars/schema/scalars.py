# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Writes the shapes of strings, numbers, booleans and null as a part of a rule."""

import functools
import math
from collections.abc import Iterable
from typing import Any

from ..language.dead_ends import unless_empty
from ..language.nodes import NOTHING, Alt, Lexeme, Node, Text, alt, both, lexeme, text
from ..regex_reader import whole_match
from . import numbers, strings
from .shapes import Shape, exact, with_values

_MOST_INTEGERS_TO_LIST = 1024
_MOST_EXACT_DIGITS = 15
"""Two numbers with no more digits than that are never parsed as the same float."""


def write(shapes: Iterable[Shape], spelling: Node | None = None) -> Node:
    """The part of a rule for a value of any of the shapes. Raises `Refusal`.

    With the regex `spelling`, it has only the numbers that match that, and the integer
    multiples that llguidance writes. See `can_be_compared`.
    """
    regexes: list[Node] = []
    others: list[Node] = []
    for shape in shapes:
        if shape.values is not None:
            regex = alt(map(_literal, shape.values))
        elif shape.kind == "string":
            regex = strings.quoted(strings.contents(shape))
        elif not shape.multiples:
            regex = numbers.regex(shape)
        elif spelling and _has_fractional_step(shape):
            regex = _multiples_regex(shape) or NOTHING
        else:
            others.append(numbers.multiples(shape))
            continue
        if spelling and shape.kind == "number":
            regex = unless_empty(both([regex, spelling]))
        regexes.append(regex)
    return alt([lexeme(alt(regexes)), *others])


def integers(shape: Shape) -> tuple[int, ...] | None:
    """The values of a small range of integers, or None for any other shape."""
    if not (shape.is_integer and shape.low and shape.high):
        return None
    low, high = math.floor(shape.low[0]), math.ceil(shape.high[0])
    if high - low > _MOST_INTEGERS_TO_LIST:
        return None
    return with_values(shape, list(range(low, high + 1)), False).values


def can_be_compared(shape: Shape) -> bool:
    """Whether `write` can keep the shape's numbers to a spelling. Raises `Refusal`."""
    return not _has_fractional_step(shape) or _multiples_regex(shape) is not None


@functools.cache
def comparable_spelling() -> Node:
    """A regex for numbers that are equal only if all but their zeros and signs are."""
    fractions = (
        rf"\d{{{count}}}\.\d{{1,{_MOST_EXACT_DIGITS - count}}}"
        for count in range(1, _MOST_EXACT_DIGITS)
    )
    return whole_match(rf"-?(?:\d+|{'|'.join(fractions)})")


@functools.cache
def one_spelling() -> Node:
    """A regex for one `comparable_spelling` of each number."""
    return both([comparable_spelling()], [whole_match(r"-0|.*\..*0")])


def _has_fractional_step(shape: Shape) -> bool:
    steps = [exact(schema.keywords["multipleOf"]) for schema in shape.multiples]
    is_whole = shape.is_integer or any(step.denominator == 1 for step in steps)
    return bool(steps) and not is_whole


def _multiples_regex(shape: Shape) -> Node | None:
    """A regex for the shape's multiples, or None if only llguidance can write them."""
    part = numbers.multiples(shape)
    options = part.items if isinstance(part, Alt) else (part,)
    regexes = [option.item for option in options if isinstance(option, Lexeme)]
    return alt(regexes) if len(regexes) == len(options) else None


def _literal(value: Any) -> Node:
    if isinstance(value, str):
        return strings.quoted(text(value))
    return alt(map(Text, spellings(value)))


def spellings(value: float | None) -> list[str]:
    """The ways to write a number, a boolean or null."""
    if value is None or isinstance(value, bool):
        return [{None: "null", True: "true", False: "false"}[value]]
    return numbers.listed(value)
