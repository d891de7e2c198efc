# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Writes the shape of an object as a part of a rule.

Named keys come in the schema's order, and any others after them.
"""

import string
from collections.abc import Iterator
from functools import cached_property

from ..language.characters import complement, ranges_of
from ..language.dead_ends import unless_empty
from ..language.nodes import (
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Chars,
    Node,
    Text,
    alt,
    both,
    lexeme,
    optional,
    repeat,
    seq,
    text,
)
from ..regex_reader import containing_a_match
from . import strings
from .lists import TooManyStates, ValueWriter
from .shapes import Goal, Shape, with_pattern

_MOST_KINDS_OF_KEYS = 256
_MARKS = string.ascii_letters + string.digits
_SPEAK_OF_OTHER_KEYS = {
    "additionalProperties",
    "unevaluatedProperties",
    "propertyNames",
}

_Tests = set[tuple[str, bool]]
"""The patterns that some keys match, and those that they miss."""
_State = tuple[int, int, frozenset[str], frozenset[str]]
"""The next key's index, the count so far, and later keys that are needed or banned."""


def write_object(shape: Shape, writer: ValueWriter) -> Node:
    """Raises `TooManyStates` if counts, patterns or dependencies are too many."""
    return _Object(shape, writer).write()


class _Object:
    def __init__(self, shape: Shape, writer: ValueWriter) -> None:
        self._shape, self._writer, self._lists = shape, writer, writer.lists
        self._keys = list(shape.named_keys())
        self._required = set(shape.required)
        self._declared = _declared_keys(shape) if writer.declared_keys_only else None
        self._members = [self._named_member(key) for key in self._keys]
        self._other_lists: dict[tuple[int, int | None], Node] = {}

    def write(self) -> Node:
        shape = self._shape
        if shape.least or shape.most is not None or shape.needs or shape.witness:
            first: _State = (0, 0, frozenset(), frozenset())
            members = self._lists.walk(first, self._moves)
        else:
            required = [key in self._required for key in self._keys]
            every = [*self._members, self._others(0, None)]
            members = self._lists.in_a_row(every, [*required, False])
        is_needed = shape.required or shape.least or shape.witness
        return self._lists.bracketed("{}", members, not is_needed)

    def _named_member(self, key: str) -> Node:
        shape = self._shape
        if not self._is_offered(key):
            return NOTHING
        if shape.key_names and not self._writer.algebra.accepts(shape.key_names, key):
            return NOTHING
        return self._member(text(key), shape.value_goal(key))

    def _is_offered(self, key: str) -> bool:
        if self._declared is None or key in self._declared:
            return True
        return any(rule.covers(key) for rule in self._shape.rules)

    def _member(self, key: Node, goal: Goal) -> Node:
        if key is NOTHING:
            return NOTHING
        name = strings.quoted(key, self._lists.style.colon)
        return seq(lexeme(name), self._writer.value(goal))

    def _moves(self, state: _State) -> Iterator[tuple[Node, _State | None]]:
        shape = self._shape
        index, count, needed, banned = state
        if index == len(self._keys):
            least = max(shape.least - count, 0)
            most = None if shape.most is None else shape.most - count
            if (least, most) not in self._other_lists:
                self._other_lists[least, most] = self._others(least, most)
            yield self._lists.after(count, self._other_lists[least, most]), None
            if count and not least and not shape.witness:
                yield EMPTY, None
            return
        key = self._keys[index]
        wants, wanted_by = self._links.get(key, (frozenset(), frozenset()))
        if key not in self._required and key not in needed:
            yield EMPTY, (index + 1, count, needed, banned - {key} | wanted_by)
        if key not in banned and count != shape.most:
            top = shape.most or max(shape.least, 1)
            then = (index + 1, min(count + 1, top), needed - {key} | wants, banned)
            yield self._lists.after(count, self._members[index]), then

    @cached_property
    def _links(self) -> dict[str, tuple[frozenset[str], frozenset[str]]]:
        """For a key: the later ones that it needs, and the later ones that need it."""
        needs, place = self._shape.needs, {key: i for i, key in enumerate(self._keys)}
        return {
            key: (
                frozenset(b for a, b in needs if a == key and place[b] > place[key]),
                frozenset(a for a, b in needs if b == key and place[a] > place[key]),
            )
            for key in {key for pair in needs for key in pair}
        }

    def _others(self, least: int, most: int | None) -> Node:
        """A list of keys that have no name. One may come twice, where that is valid."""
        if most == 0:
            return NOTHING
        if not (witness := self._shape.witness):
            return self._list_of(self._kinds_of_keys((), ()), least, most)
        # It comes last, so that no key of the same name takes its place.
        last = alt(
            self._member(strings.contents(k), g)
            for k, g in self._kinds_of_keys(*witness)
        )
        before = self._list_of(self._kinds_of_keys((), ()), least, most and most - 1)
        before = seq(before, self._lists.style.comma)
        return seq(before if least > 1 else optional(before), last)

    def _list_of(
        self, kinds: list[tuple[Shape, Goal]], least: int, most: int | None
    ) -> Node:
        lists = self._lists
        if all(key.values is not None for key, _ in kinds):
            goals = {name: goal for key, goal in kinds for name in key.values or ()}
            members = [self._member(text(name), goal) for name, goal in goals.items()]
            return lists.distinct([m for m in members if m is not NOTHING], least, most)
        regexes = [(strings.contents(key), goal) for key, goal in kinds]
        member = lists.new_rule(alt(self._member(*each) for each in regexes))
        if least <= 1:
            return lists.repeated(member, least, most)
        # A key that comes twice counts once, so these must differ in a visible way.
        more = repeat(lists.after(1, member), 0, most and most - least)
        for is_by_first in (True, False):
            members = [self._marked(regexes, mark, is_by_first) for mark in _marks()]
            members = [each for each in members if each is not NOTHING]
            if len(members) >= least:
                return lists.distinct(members, least, least, more)
        return NOTHING

    def _marked(
        self, regexes: list[tuple[Node, Goal]], mark: Node, is_first: bool
    ) -> Node:
        marked = seq(mark, ANY_TEXT) if is_first else seq(ANY_TEXT, mark)
        return alt(
            self._member(unless_empty(both([regex, marked])), goal)
            for regex, goal in regexes
        )

    def _kinds_of_keys(
        self, key_goal: Goal, value_goal: Goal
    ) -> list[tuple[Shape, Goal]]:
        """The unnamed keys, by the rules that cover them, with their values."""
        shape, algebra = self._shape, self._writer.algebra
        patterns = dict.fromkeys(p for rule in shape.rules for p, _ in rule.patterns)
        for_all = (*value_goal, *(r.value for r in shape.rules if not r.patterns))
        if (self._declared is not None and not patterns) or not algebra.shapes_of(
            for_all
        ):
            return []
        if not (patterns or shape.key_names or key_goal):
            return [(Shape("string", not_values=tuple(self._keys)), for_all)]
        names = set(self._keys)
        kinds: list[tuple[Shape, _Tests]] = []
        for key in algebra.shapes_of((*shape.key_names, *key_goal)):
            if key.kind == "string" and key.values is not None:
                left = tuple(name for name in key.values if name not in names)
                kinds.append((key._replace(values=left), set()))
            elif key.kind == "string":
                unnamed = key._replace(not_values=(*key.not_values, *self._keys))
                kinds.append((unnamed, set()))
        earlier: Node = NOTHING
        for pattern in patterns:
            matches = containing_a_match(pattern, True)
            is_apart = unless_empty(both([matches, earlier])) is NOTHING
            earlier = alt([earlier, matches])
            kinds = [
                part for kind in kinds for part in _divided(*kind, pattern, is_apart)
            ]
            if len(kinds) > _MOST_KINDS_OF_KEYS:
                raise TooManyStates
        found = []
        for key, tests in kinds:
            values = [r.value for r in shape.rules if tests.issuperset(r.patterns)]
            if values or self._declared is None:
                found.append((key, (*values, *value_goal)))
        return found


def _divided(
    key: Shape, tests: _Tests, pattern: str, is_apart: bool
) -> Iterator[tuple[Shape, _Tests]]:
    """The keys that match and those that miss. If `is_apart`, no key matches both this
    pattern and an earlier one, which keeps the regexes small."""
    if is_apart and any(is_wanted for _, is_wanted in tests):
        yield key, tests | {(pattern, False)}
        return
    left = tuple(each for each in key.patterns if each not in tests)
    matching = key._replace(patterns=left) if is_apart else key
    for part, is_wanted in ((matching, True), (key, False)):
        if (
            strings.contents(part := with_pattern(part, pattern, is_wanted))
            is not NOTHING
        ):
            yield part, tests | {(pattern, is_wanted)}


def _declared_keys(shape: Shape) -> set[str] | None:
    """What `declared_keys_only` leaves, patterns aside. None if it does not apply."""
    keywords = [schema.keywords for schema in shape.included]
    if not any("properties" in each for each in keywords):
        return None
    if shape.constant or any(each.keys() & _SPEAK_OF_OTHER_KEYS for each in keywords):
        return None
    declared = {key for pair in shape.needs for key in pair[1:]}
    for each in keywords:
        declared.update(each.get("properties", ()), each.get("required", ()))
    return declared


def _marks() -> list[Node]:
    return [*map(Text, _MARKS), Chars(complement(ranges_of(_MARKS)))]
