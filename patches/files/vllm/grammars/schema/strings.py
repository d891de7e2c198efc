# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Writes the shape of a string as a regex, first plain and then as JSON spells it."""

import functools
import re
from collections import defaultdict
from json.encoder import encode_basestring

from ..language.characters import Ranges, difference, intersection, ranges_of, union
from ..language.dead_ends import surely_matches, unless_empty
from ..language.nodes import (
    ANY_CHAR,
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Alt,
    Both,
    Chars,
    Node,
    Repeat,
    Seq,
    Text,
    alt,
    both,
    chars,
    children,
    is_nullable,
    repeat,
    rewriter,
    seq,
    text,
    with_children,
)
from ..memos import memo
from ..regex_reader import containing_a_match, whole_match
from .formats import FORMATS, LONG_PART, SHORT_PART
from .shapes import Shape

_ESCAPED = union([(0, 0x1F)], ranges_of('"\\'))
_QUOTE = Text('"')
_FIXED_START = re.compile(r"\^[^*+{]*")
"""Matches a pattern that only says how a string begins, such as `^https?://`."""


def contents(shape: Shape, is_wide: bool = False) -> Node:
    """A regex for the shape's strings, with no quotes or escapes. `NOTHING` if none."""
    if shape.values is not None:
        return alt(map(text, shape.values))
    parts = (shape.patterns, shape.formats, shape.not_values)
    return _contents(shape.least, shape.most, *parts, is_wide)


@memo
def _contents(
    least: int,
    most: int | None,
    patterns: tuple[tuple[str, bool], ...],
    formats: tuple[tuple[str, bool], ...],
    not_values: tuple[str, ...],
    is_wide: bool,
) -> Node:
    regexes: dict[bool, list[Node]] = {True: [], False: [alt(map(text, not_values))]}
    if not patterns and not formats and most is None:  # This is never empty.
        return both([repeat(ANY_CHAR, least) if least else ANY_TEXT], regexes[False])
    for pattern, is_wanted in dict.fromkeys(patterns):
        regexes[is_wanted].append(containing_a_match(pattern, is_wide == is_wanted))
    for name in dict.fromkeys(name for name, is_wanted in formats if not is_wanted):
        regexes[False].append(_format(name, not is_wide))
    names = dict.fromkeys(name for name, is_wanted in formats if is_wanted)

    def within(longest: int | None, bounds_up_to: int = 0) -> Node:
        wanted = [_format(name, is_wide, bounds_up_to) for name in names]
        wanted += regexes[True]
        shortest = 0 if all(map(is_nullable, wanted)) else 1
        if least > shortest or longest is not None:
            wanted.append(repeat(ANY_CHAR, least, longest))
        return both(wanted, regexes[False])

    found = unless_empty(within(most))
    if found is NOTHING or is_wide or not names:
        return found
    # To rule a token out, llguidance may try each length of each bounded part. So long
    # parts stay open beside keywords that could lead it into a dead end there.
    is_plain = len(formats) == 1 and all(
        is_wanted and _FIXED_START.fullmatch(pattern) for pattern, is_wanted in patterns
    )
    if least <= SHORT_PART:
        # A `maxLength` says how long the long parts may be.
        longest_bound = LONG_PART if most is None else LONG_PART - 1
        bounded = within(most, longest_bound if is_plain else SHORT_PART)
    elif is_plain and most is None:
        bounded = within(least + LONG_PART)
    else:
        return found
    is_alone = is_plain and least <= 1 and not patterns and not not_values
    return bounded if is_alone or surely_matches(quoted(bounded)) else found


def is_endless(shape: Shape) -> bool:
    """Whether the shape's only pattern shows that each string could go on without end.

    That is so for `^[a-z]+$` and for `^x-`.
    """
    is_limited = shape.values is not None or shape.formats or shape.most is not None
    if is_limited or len(shape.patterns) != 1:
        return False
    pattern, is_wanted = shape.patterns[0]
    return is_wanted and _ends_in_a_loop(containing_a_match(pattern, False))


def _ends_in_a_loop(regex: Node) -> bool:
    if isinstance(regex, Seq):
        return bool(regex.items) and _ends_in_a_loop(regex.items[-1])
    if isinstance(regex, Alt):
        return bool(regex.items) and all(map(_ends_in_a_loop, regex.items))
    return (
        isinstance(regex, Repeat)
        and regex.most is None
        and isinstance(regex.item, Chars)
    )


@functools.cache
def _format(name: str, is_wide: bool, bounds_up_to: int = 0) -> Node:
    return whole_match(FORMATS[name].pattern(is_wide, bounds_up_to))


def quoted(regex: Node, then: Node = EMPTY) -> Node:
    """A regex for the given one's texts as JSON strings, each followed by `then`.

    A text has only the spelling of `json.dumps`. Otherwise an escape could bring in a
    string that the schema forbids.
    """
    if isinstance(regex, Text) and isinstance(then, Text):
        return Text(encode_basestring(regex.text) + then.text)
    if isinstance(regex, Text):
        return seq(Text(encode_basestring(regex.text)), then)
    if isinstance(regex, Both):  # llguidance's masks are quick only with it outermost.
        return with_children(regex, tuple(quoted(r, then) for r in children(regex)))
    return seq(_in_quotes(regex), then)


@memo
def _in_quotes(regex: Node) -> Node:
    return seq(_QUOTE, rewriter(_escaped)(regex), _QUOTE)


def _escaped(node: Node) -> Node | None:
    if isinstance(node, Text):
        return Text(encode_basestring(node.text)[1:-1])
    return _escaped_chars(node.ranges) if isinstance(node, Chars) else None


@memo
def _escaped_chars(ranges: Ranges) -> Node:
    endings = defaultdict(list)
    for low, high in intersection(ranges, _ESCAPED):
        for code in range(low, high + 1):
            escape = encode_basestring(chr(code))[1:-1]
            endings[escape[:-1]].append(escape[-1])
    escapes = (
        seq(Text(start), Chars(ranges_of(end))) for start, end in endings.items()
    )
    return alt([chars(difference(ranges, _ESCAPED)), *escapes])
