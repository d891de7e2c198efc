# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Writes the shape of an array as a part of a rule."""

import json
import math
from collections.abc import Iterator
from itertools import product

from ..language.nodes import EMPTY, NOTHING, Node
from .lists import ValueWriter
from .shapes import Goal, Shape, canonical_json, with_values

_MOST_INTEGERS_TO_LIST = 1024
_State = tuple[int, tuple[int, ...]]
"""The next item's index, and how many items each `contains` has counted."""


def write_array(shape: Shape, writer: ValueWriter) -> Node:
    """The part of a rule for the shape's arrays.

    Raises `Refusal` for a `uniqueItems` that cannot be enforced.
    """
    lists = writer.lists
    if shape.unique and (shape.most is None or shape.most > 1) and not _is_one(shape):
        members = lists.distinct(_listed_items(shape, writer), shape.least, shape.most)
    elif shape.prefix or shape.contains:
        first = (0, (0,) * len(shape.contains))
        members = lists.walk(first, lambda state: _moves(shape, writer, state))
    else:
        members = lists.repeated(writer.value(shape.items), shape.least, shape.most)
    is_needed = shape.least or any(part.least for part in shape.contains)
    return lists.bracketed("[]", members, not is_needed)


def _is_one(shape: Shape) -> bool:
    """Whether the shape is one constant array, in which no item comes twice."""
    if shape.constant is None:
        return False
    items = [canonical_json(item) for item in json.loads(shape.constant)]
    return len(set(items)) == len(items)


def _moves(
    shape: Shape, writer: ValueWriter, state: _State
) -> Iterator[tuple[Node, _State | None]]:
    """What may be written in this state, with the next state, for `Lists.walk`."""
    index, counts = state
    parts = list(zip(shape.contains, counts, strict=True))
    if index >= max(shape.least, 1) and all(n >= part.least for part, n in parts):
        yield EMPTY, None
    if index == shape.most:
        return
    starts = [part.start for part in shape.contains]
    last = shape.most or max(1, shape.least, len(shape.prefix), *starts)
    choices: list[list[tuple[Goal, int]]] = []
    for part, count in parts:
        if index < part.start:
            choices.append([((), count)])
            continue
        # An item that is not counted may satisfy it too, unless there is a limit.
        other = () if part.most is None else (part.schema.negation,)
        choices.append([(other, count)])
        if count < (part.least if part.most is None else part.most):
            choices[-1].append(((part.schema,), count + 1))
    for chosen in product(*choices):
        goal = sum((goal for goal, _ in chosen), shape.item_goal(index))
        member = writer.lists.after(index, writer.value(goal))
        yield member, (min(index + 1, last), tuple(count for _, count in chosen))


def _listed_items(shape: Shape, writer: ValueWriter) -> list[Node]:
    """A part of a rule for each value that an item can have."""
    assert shape.unique
    if shape.prefix or shape.contains:
        raise shape.unique.refusal(
            "uniqueItems",
            "it cannot be enforced beside prefixItems or contains. Drop one",
        )
    found: dict[object, Shape] = {}
    for item in writer.algebra.shapes_of(shape.items):
        if item.constant is not None:
            found[item.constant] = item
            continue
        values = item.values if item.values is not None else _integers(item)
        if values is None:
            raise shape.unique.refusal(
                "uniqueItems",
                "it can be enforced only where the items' values can be listed. Give "
                "them an enum, or remove it and drop duplicates from the output",
            )
        found |= {(item.kind, value): Shape(item.kind, (value,)) for value in values}
    written = (writer.write([item]) for item in found.values())
    return [node for node in written if node is not NOTHING]


def _integers(shape: Shape) -> tuple[int, ...] | None:
    """The values of a small range of integers, or None for any other shape."""
    if not (shape.is_integer and shape.low and shape.high):
        return None
    low, high = math.floor(shape.low[0]), math.ceil(shape.high[0])
    if high - low > _MOST_INTEGERS_TO_LIST:
        return None
    return with_values(shape, list(range(low, high + 1)), False).values
