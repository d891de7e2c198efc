# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Refuses a tag whose texts would have too many readings to follow in a step."""

from typing import NamedTuple

from .envelope import Choice, Free, Loop, Node, Row, Text, Token
from .slots import Slot

_DEEPEST = 200
_MOST_PARTS_AT_ONCE = 64
_MOST_EMPTY_REPEATS = 1000


class _Edge(NamedTuple):
    """The texts of no fixed length with which a node may begin, or end."""

    is_free: bool = False
    num_parts: int = 0

    def beside(self, other: "_Edge") -> "_Edge":
        return _Edge(self.is_free or other.is_free, self.num_parts + other.num_parts)


class _Outline(NamedTuple):
    may_be_empty: bool
    first: _Edge = _Edge()
    last: _Edge = _Edge()
    size: int = 1
    """Its nodes, each as often as a repeat could reach it without any text."""


def check_ambiguity(start: Node) -> None:
    """Raises `ValueError` with the cause and a remedy."""
    _outline(start, 0)


def _outline(node: Node, depth: int) -> _Outline:
    if depth > _DEEPEST:
        raise RecursionError
    if isinstance(node, Free):
        return _Outline(True, _Edge(is_free=True), _Edge(is_free=True))
    if isinstance(node, Slot):
        if node.part.style:
            return _Outline(True)
        is_json, part = node.part.constraint.kind == "json_schema", _Edge(num_parts=1)
        return _Outline(False, part, _Edge() if is_json else part)
    if isinstance(node, Loop):
        return _repeated(_outline(node.item, depth + 1), node)
    found = _Outline(isinstance(node, Row))
    for item in node.items if isinstance(node, Row | Choice) else ():
        if isinstance(item, Text | Token) and isinstance(node, Row):  # Most are.
            found = _Outline(False, found.first, size=found.size + 1)
            continue
        join = _then if isinstance(node, Row) else _either
        found = join(found, _outline(item, depth + 1))
        if found.first.num_parts > _MOST_PARTS_AT_ONCE:
            raise ValueError(
                f"over {_MOST_PARTS_AT_ONCE} schemas, regexes or grammars begin at one "
                "place. Give each its own begin"
            )
    return found


def _either(one: _Outline, other: _Outline) -> _Outline:
    return _Outline(
        one.may_be_empty or other.may_be_empty,
        one.first.beside(other.first),
        one.last.beside(other.last),
        one.size + other.size,
    )


def _then(one: _Outline, other: _Outline) -> _Outline:
    _check_neighbours(one.last, other.first)
    return _Outline(
        one.may_be_empty and other.may_be_empty,
        one.first.beside(other.first) if one.may_be_empty else one.first,
        one.last.beside(other.last) if other.may_be_empty else other.last,
        one.size + other.size,
    )


def _repeated(item: _Outline, loop: Loop) -> _Outline:
    if loop.most != 1:
        _check_neighbours(item.last, item.first)
    if item.may_be_empty and (count := loop.most or loop.least) > 1:
        item = item._replace(size=item.size * count)
        if item.size > _MOST_EMPTY_REPEATS:
            raise ValueError("it often repeats what may be empty. Lower its repeats")
    return item._replace(may_be_empty=item.may_be_empty or not loop.least)


def _check_neighbours(last: _Edge, first: _Edge) -> None:
    """Raises `ValueError` if a part could begin or end at every character."""
    if any(last) and any(first) and (last.num_parts or first.num_parts):
        raise ValueError(
            "a schema, regex or grammar touches free text or another one. Put a "
            "const_string between them"
        )
