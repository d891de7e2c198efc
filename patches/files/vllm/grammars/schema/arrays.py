# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Writes the shape of an array as a part of a rule.

The rules enforce `uniqueItems` over a few listed values. Otherwise a matcher does.
"""

import json
from collections.abc import Callable, Iterator
from itertools import product

from ..language.nodes import EMPTY, NOTHING, Node
from .lists import MOST_IN_ANY_ORDER, Lists, ValueWriter
from .repeats import Note
from .scalars import can_be_compared, integers
from .shapes import Goal, Shape, canonical_json

_State = tuple[int, tuple[int, ...]]
"""The next item's index, and how many items each `contains` has counted."""


def write_array(shape: Shape, writer: ValueWriter) -> Note:
    """The note that has the part of a rule for the shape's arrays.

    Raises `Refusal` for a `uniqueItems` that cannot be enforced.
    """
    is_tuple = any(schema.strictness.has_no_other_items for schema in shape.included)
    if is_tuple and not shape.contains:
        shape = shape.with_size(most=max(len(shape.prefix), shape.least))
    lists, note = writer.lists, Note(shape)
    could_repeat = (shape.most is None or shape.most > 1) and not _is_one(shape)
    listed = _items_to_list(shape, writer) if shape.unique and could_repeat else None
    note.has_loose_items = could_repeat and listed is None

    def item(index: int, goal: Goal) -> Node:
        value = writer.value(goal, bool(shape.unique) and could_repeat)
        return note.add(index if index < len(shape.prefix) else None, value)

    if listed is not None:
        written = (note.add(None, writer.write([each])) for each in listed)
        items = [node for node in written if node is not NOTHING]
        members = lists.distinct(items, shape.least, shape.most)
    elif shape.prefix or shape.contains:
        first = (0, (0,) * len(shape.contains))
        members = lists.walk(first, lambda state: _moves(shape, lists, item, state))
    else:
        members = lists.repeated(item(0, shape.items), shape.least, shape.most)
    is_needed = shape.least or any(part.least for part in shape.contains)
    note.part = lists.bracketed("[]", members, not is_needed)
    return note


def _is_one(shape: Shape) -> bool:
    """Whether the shape is one constant array, in which no item comes twice."""
    if shape.constant is None:
        return False
    items = [canonical_json(item) for item in json.loads(shape.constant)]
    return len(set(items)) == len(items)


def _moves(
    shape: Shape, lists: Lists, item: Callable[[int, Goal], Node], state: _State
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
        member = lists.after(index, item(index, goal))
        yield member, (min(index + 1, last), tuple(count for _, count in chosen))


def _items_to_list(shape: Shape, writer: ValueWriter) -> list[Shape] | None:
    """Each value of a unique item, or None if a matcher is to ban the repeats."""
    assert shape.unique
    if shape.contains:
        raise shape.unique.refusal(
            "uniqueItems", "it cannot be enforced beside contains. Drop one"
        )
    listed = None if shape.prefix else _listed(writer.algebra.shapes_of(shape.items))
    if listed is not None:
        is_long = len(listed) > max(MOST_IN_ANY_ORDER, shape.least)
        is_plain = all(
            item.values and type(item.values[0]) is not float for item in listed
        )
        return None if is_long and is_plain and writer.bans_repeats else listed
    if not writer.bans_repeats:
        raise shape.unique.refusal(
            "uniqueItems",
            "in a grammar, or with separators of your own, it needs items whose values "
            "can be listed, and no prefixItems. Give them an enum, or remove it",
        )
    for goal in (*shape.prefix, shape.items):
        if not all(map(can_be_compared, writer.algebra.shapes_of(goal))):
            raise shape.unique.refusal(
                "uniqueItems",
                "it cannot be enforced beside this fraction as the items' multipleOf. "
                "Drop one, or count in integers",
            )
    return None


def _listed(items: list[Shape]) -> list[Shape] | None:
    """A shape for each of the shapes' values, or None if they cannot be listed."""
    found: dict[object, Shape] = {}
    for item in items:
        if item.constant is not None:
            found[item.constant] = item
            continue
        values = item.values if item.values is not None else integers(item)
        if values is None:
            return None
        found |= {(item.kind, value): Shape(item.kind, (value,)) for value in values}
    return list(found.values())
