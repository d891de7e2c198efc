# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Turns anchors and look-ahead into intersections, which llguidance has.

Most look-ahead inside a repeat needs more, and is left to `language.look_ahead`.
"""

import re
from dataclasses import dataclass

from .language.look_ahead import (
    Ahead,
    Assertion,
    End,
    looks_only_ahead,
    without_look_ahead,
)
from .language.nodes import (
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Alt,
    Chars,
    Node,
    Repeat,
    Seq,
    alt,
    both,
    descendants,
    is_nullable,
    repeat,
    rewriter,
    seq,
)

_MOST_PATHS = 256


@dataclass(eq=False, slots=True)
class Start(Assertion):
    is_per_line: bool


@dataclass(eq=False, slots=True)
class Boundary(Assertion):
    word_char: Node


def assertions_in(regex: Node) -> list[Assertion]:
    """The regex's assertions, apart from those inside a look-ahead."""
    return [node for node in descendants(regex) if isinstance(node, Assertion)]


def repeats_look_ahead(node: Node) -> bool:
    """Whether the node is a repeat with look-ahead, and may have several rounds."""
    if not isinstance(node, Repeat) or node.most == 1:
        return False
    return any(isinstance(each, Ahead) for each in assertions_in(node))


def without_assertions(regex: Node, pattern: str, is_at_start: bool = True) -> Node:
    """A regex without assertions that matches the same whole texts.

    Raises `ValueError` if there is none, with a position in `pattern`.
    """
    return alt(_joined(path, pattern, is_at_start) for path in _paths(regex, pattern))


def _paths(node: Node, pattern: str) -> list[list[Node]]:
    """The node as alternatives, each a row of plain regexes and assertions.

    A repeat that looks ahead stays whole.
    """
    found = assertions_in(node)
    if not found or isinstance(node, Assertion):
        return [[] if node is EMPTY else [node]]
    if isinstance(node, Alt):
        return [path for item in node.items for path in _paths(item, pattern)]
    if isinstance(node, Repeat):
        if repeats_look_ahead(node) and looks_only_ahead(node):
            return [[node]]
        return _paths(_unrolled(node, found, pattern), pattern)
    assert isinstance(node, Seq)
    paths: list[list[Node]] = [[]]
    for item in node.items:
        endings = _paths(item, pattern)
        paths = [path + ending for path in paths for ending in endings]
        if len(paths) > _MOST_PATHS:
            raise ValueError(
                "too many of its alternatives have anchors or look-ahead. Move those "
                "to the pattern's ends"
            )
    return paths


def _unrolled(node: Repeat, found: list[Assertion], pattern: str) -> Node:
    """The repeat with its first and last rounds written out.

    An anchor can hold only in those, so the rounds between them need none.
    """
    item, least, most = node.item, node.least, node.most
    few = [EMPTY if least == 0 else NOTHING, item if least <= 1 else NOTHING]
    if most == 1:
        return alt(few)
    if not all(
        isinstance(each, End) or (isinstance(each, Start) and not each.is_per_line)
        for each in found
    ):
        raise _refusal(r"a ^ or \b inside a repeat", r"\\[bA]|(?<![\[\\])\^", pattern)
    plain = rewriter(lambda part: NOTHING if isinstance(part, Assertion) else None)
    between = repeat(plain(item), max(least - 2, 0), None if most is None else most - 2)
    return alt([*few, seq(item, between, item)])


def _joined(path: list[Node], pattern: str, is_at_start: bool) -> Node:
    """A regex without assertions for one of the rows that `_paths` gives."""
    for place in [i for i, node in enumerate(path) if isinstance(node, Start)]:
        start, before = path[place], _plain_parts(path[:place])
        assert isinstance(start, Start)
        is_unsure = start.is_per_line or any(map(assertions_in, before))
        if not is_at_start or (before and is_unsure):
            raise _refusal("a ^ that is not at the start", r"(?<=[^\[\\])\^", pattern)
        if not all(map(is_nullable, before)):
            return NOTHING
        path = [EMPTY if i < place and n in before else n for i, n in enumerate(path)]

    rest: Node = EMPTY
    endings: list[Node] = []
    for place, node in reversed(list(enumerate(path))):
        is_first = is_at_start and not _plain_parts(path[:place])
        if isinstance(node, End):
            if rest is ANY_TEXT:
                rest = node.rest
            elif rest is not EMPTY:
                rest = both([rest, node.rest])
        elif isinstance(node, Ahead):
            ahead = without_assertions(node.rest, pattern, is_first)
            rest = both([rest, ahead]) if node.is_wanted else both([rest], [ahead])
        elif isinstance(node, Boundary):
            if is_first:
                rest = both([rest, seq(node.word_char, ANY_TEXT)])
            elif rest is EMPTY and is_at_start:
                endings.append(seq(ANY_TEXT, node.word_char))
            else:
                raise _refusal(r"a \b within the text", r"(?<=.)\\b", pattern)
        elif repeats_look_ahead(node):
            short = _as_a_ban(node, pattern) if rest is EMPTY else None
            rest = short or without_look_ahead(seq(node, rest))
        elif not isinstance(node, Start):
            rest = seq(node, rest)
    return both([rest, *endings])


def _as_a_ban(node: Node, pattern: str) -> Node | None:
    """A last repeat such as `((?!no).)*` as `.*` without `.*no.*`. None for any other.

    That stays small for any count, and for any number of words.
    """
    match node:
        case Repeat(Seq((Ahead(banned, False), Chars() as char)), least, most):
            banned = without_assertions(banned, pattern, is_at_start=False)
            if is_nullable(banned):
                return None
            return both([repeat(char, least, most)], [seq(ANY_TEXT, banned)])
    return None


def _plain_parts(path: list[Node]) -> list[Node]:
    return [n for n in path if n is not EMPTY and not isinstance(n, Assertion)]


def _refusal(what: str, spelling: str, pattern: str) -> ValueError:
    found = re.search(spelling, pattern)
    return ValueError(
        f"{what}, at position {found.start() if found else 0} or later, cannot be "
        "enforced. Match the characters themselves, as with [^x]"
    )
