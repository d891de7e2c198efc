# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Resolves a schema's choices and negations into a list of shapes.

A choice, such as `anyOf`, gives shapes for each branch. A negation is first only noted
in a shape's `excluded`, and at the end replaced by the ways to fail that schema. The
package's docstring explains *narrow* and *wide*.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ..language.nodes import NOTHING
from . import numbers, shapes, strings
from .document import Refusal, Schema
from .shapes import EVERY_VALUE, Goal, Shape, Witness
from .violations import (
    DEPENDENCIES,
    REFERENCES,
    Way,
    constant,
    listed_values,
    ways_to_fail,
)

_MOST_SHAPES = 512
"""For one value, where choices multiply. The parser has to follow them all at once."""
_MOST_SHAPES_WITH_EVERY_WAY = 48
"""Beyond that many, a negated schema is failed only in the plainest ways."""
_MOST_WITNESSES = 3
"""For one object, since each way to share keys among them is written out."""
_DEEPEST_LOOK = 6
"""How many levels of nested values are searched to prove that a shape is empty."""
# These are applied last, so that `properties` decides the order of keys.
_CONDITIONS = ("if", *DEPENDENCIES)
_UNEVALUATED = {"object": "unevaluatedProperties", "array": "unevaluatedItems"}


class _TooManyWays(Exception):
    pass


class Algebra:
    """Finds and remembers the shapes of one document's goals. May raise `Refusal`."""

    def __init__(self) -> None:
        self._known: dict[tuple[Goal, bool], list[Shape]] = {}
        self._unsettled: dict[tuple[Goal, bool], list[Shape]] = {}
        self._empty: dict[tuple[Goal, bool], bool] = {}
        self._looking_at: list[Goal] = []
        self._tags: dict[tuple[Schema, str], dict[str | None, frozenset[Any]]] = {}

    def shapes_of(self, goal: Goal, is_wide: bool = False) -> list[Shape]:
        """The shapes that together hold the goal's values. Some may yet prove empty."""
        goal = simplified(goal)
        if (goal, is_wide) not in self._known:
            # Many goals begin with the same schema, as under the branches of a choice.
            if (first := (goal[:1], is_wide)) not in self._unsettled:
                self._unsettled[first] = self._under_all(EVERY_VALUE, *first)
            found = self._under_all(self._unsettled[first], goal[1:], is_wide)
            found = [each for shape in found for each in self._settled(shape, is_wide)]
            if not found and (lenient := tuple(s.lenient for s in goal)) != goal:
                found = self.shapes_of(lenient, is_wide)
            self._known[goal, is_wide] = found
        return self._known[goal, is_wide]

    def accepts(self, goal: Goal, string: str, is_wide: bool = False) -> bool:
        """Whether the string satisfies the goal."""
        found = self._under_all([Shape("string", (string,))], goal, is_wide)
        return any(self._settled(shape, is_wide) for shape in found)

    def _under_all(
        self, found: list[Shape], goal: Iterable[Schema], is_wide: bool
    ) -> list[Shape]:
        for schema in goal:
            found = self._under(found, schema, is_wide)
        return found

    def _under(self, found: list[Shape], schema: Schema, is_wide: bool) -> list[Shape]:
        """The parts of the shapes that satisfy the schema.

        What the schema negates is only added to their `excluded`.
        """
        schema = schema.target
        keywords = schema.official_keywords if is_wide else schema.keywords
        names = sorted(keywords, key=_CONDITIONS.__contains__)
        only_kind = None if is_wide else schema.strictness.kind
        result = []
        for first in found:
            if not _has_kind(keywords, first.kind) or only_kind not in (
                None,
                first.kind,
            ):
                continue
            current = [first]
            if not schema.is_derived:
                current = [first._replace(included=(*first.included, schema))]
            for name in names:
                if name == "type" and first.kind != "number":
                    continue
                own = schema
                if name == "pattern" and schema.strictness.pattern and not is_wide:
                    own = schema.derive({name: schema.strictness.pattern})
                current = self._under_keyword(current, own, name, is_wide)
            if _UNEVALUATED.get(first.kind) in keywords and not is_wide:
                current = [_closed(shape, len(first.included)) for shape in current]
            result += current
            if len(result) > max(_MOST_SHAPES, len(found)) and len(found) > len(
                EVERY_VALUE
            ):
                raise _too_many(schema, "")
        return result

    def _under_keyword(
        self, found: list[Shape], schema: Schema, name: str, is_wide: bool
    ) -> list[Shape]:
        """The parts of the shapes, all of one kind, that satisfy the keyword `name`."""
        value = schema.keywords[name]
        if not found:
            return found
        kind = found[0].kind
        match name:
            case "allOf":
                return self._under_all(found, value, is_wide)
            case _ if name in REFERENCES:
                return self._under(found, value, is_wide)
            case "not":
                return [shape.without(value) for shape in found]
            case "anyOf" | "oneOf":
                options: list[Goal] = [(each,) for each in value]
                if name == "oneOf":
                    options = self._each_alone(value, kind, is_wide)
                return self._under_any(found, options, schema, name, is_wide)
            case "if" if schema.keywords.keys() & {"then", "else"}:
                then, otherwise = (
                    [schema.keywords[k]] if k in schema.keywords else []
                    for k in ("then", "else")
                )
                cases = [(value, *then), (value.negation, *otherwise)]
                return self._under_any(found, cases, schema, name, is_wide)
            case "if" if kind in _UNEVALUATED and schema.document.has_unevaluated:
                # It asserts nothing, but where it holds, its keys and items count.
                return self._under_any(found, [(), (value,)], schema, name, is_wide)
            case _ if name in DEPENDENCIES and kind == "object":
                for key in value:
                    found = self._under_dependency(found, schema, name, key, is_wide)
                return found
            case "const" | "enum" if kind in _UNEVALUATED:
                return [
                    shape._replace(constant=shapes.canonical_json(each))
                    for each in listed_values(name, value, kind)
                    for shape in self._under(found, constant(schema, each), is_wide)
                ]
            case "const" | "enum":
                values = listed_values(name, value, kind)
                found = [shapes.with_values(shape, values, is_wide) for shape in found]
            case _:
                found = [
                    shapes.narrowed(s, schema, name, value, is_wide) for s in found
                ]
        return [shape for shape in found if shape.values != ()]

    def _under_dependency(
        self, found: list[Shape], schema: Schema, name: str, key: str, is_wide: bool
    ) -> list[Shape]:
        """The parts of the object shapes that lack `key`, or have what it asks for."""
        then = schema.keywords[name][key]
        if isinstance(then, Schema) and then.target.keywords.keys() <= {"required"}:
            then = then.target.keywords.get("required", [])
        if isinstance(then, list):
            pairs = [(key, other) for other in then]
            return [shape._replace(needs=(*shape.needs, *pairs)) for shape in found]
        absent = schema.derive({"properties": {key: schema.document.never}})
        cases = [(absent,), (then, schema.derive({"required": [key]}))]
        if name != "dependencies" or not schema.document.has_unevaluated:
            return self._under_any(found, cases, schema, name, is_wide)
        # No draft has both `dependencies` and `unevaluatedProperties`, so the keys
        # that the first names must not count as evaluated: drop it from `included`.
        found = [s._replace(included=(*s.included, absent)) for s in found]
        return [
            shape._replace(included=shape.included[: shape.included.index(absent)])
            for shape in self._under_any(found, cases, schema, name, is_wide)
        ]

    def _under_any(
        self,
        found: list[Shape],
        options: Iterable[Goal],
        schema: Schema,
        name: str,
        is_wide: bool,
    ) -> list[Shape]:
        """The parts of the shapes that satisfy any of the options."""
        result: list[Shape] = []
        for goal in options:
            parts = self._under_all(found, goal, is_wide)
            if len(found) > 1:
                parts = [part for part in parts if not self._is_empty(part, is_wide)]
                if len(result) + len(parts) > max(_MOST_SHAPES, len(found)):
                    raise _too_many(schema, name)
            result += parts
        return _with_lists_joined(result)

    def _each_alone(
        self, branches: list[Schema], kind: str, is_wide: bool
    ) -> list[Goal]:
        """The goals of a `oneOf`: each branch, and not those that may overlap it."""
        if is_wide and kind in _UNEVALUATED:
            return [(branch,) for branch in branches]
        tags = [self._tags_of(branch, kind) for branch in branches]
        possible = {i for i, each in enumerate(tags) if each.get(None, True)}
        with_tag: defaultdict[object, set[int]] = defaultdict(set)
        with_value: defaultdict[object, set[int]] = defaultdict(set)
        for i in possible:
            for place, values in tags[i].items():
                with_tag[place].add(i)
                for value in values:
                    with_value[place, value].add(i)
        untagged = {place: possible - found for place, found in with_tag.items()}
        goals = []
        for i in sorted(possible):
            rivals = possible
            for place, values in tags[i].items():
                alike = untagged[place].union(*(with_value[place, v] for v in values))
                rivals = alike & rivals
            negations = (branches[j].negation for j in sorted(rivals) if j != i)
            goals.append((branches[i], *negations))
        return goals

    def _tags_of(self, schema: Schema, kind: str) -> dict[str | None, frozenset[Any]]:
        """The short lists of values that the schema allows, by where they apply.

        A required key gives the list for its value, and None the list for the whole
        value. Two branches of a `oneOf` whose lists for one place have nothing in
        common cannot overlap, which saves negating them.
        """
        if (schema, kind) not in self._tags:
            self._tags[schema, kind] = tags = {}
            found = [s for s in self.shapes_of((schema,), True) if s.kind == kind]
            places: dict[str | None, list[Shape] | None] = {None: found}
            if len(found) == 1:
                for key in found[0].required:
                    places[key] = self._look_at(found[0].value_goal(key), True)
            for place, parts in places.items():
                if parts is not None and all(s.values is not None for s in parts):
                    tags[place] = frozenset(v for s in parts for v in s.values or ())
        return self._tags[schema, kind]

    def _settled(self, shape: Shape, is_wide: bool) -> list[Shape]:
        """Shapes with no `excluded`, for this one's values that fail those schemas."""
        if not shape.excluded:
            return [shape]
        if shape.values is not None:
            bare = shape._replace(excluded=())
            taken = {
                value
                for schema in shape.excluded
                for part in self._under([bare], schema, not is_wide)
                for each in self._settled(part, not is_wide)
                for value in each.values or ()
            }
            left = tuple(value for value in shape.values if value not in taken)
            return [bare._replace(values=left)] if left else []
        if any(
            s.target in shape.included or not s.target.keywords for s in shape.excluded
        ):
            return []
        if is_wide:
            return [shape._replace(excluded=())]
        try:
            return self._without_excluded(shape, is_frugal=False)
        except _TooManyWays:
            return self._without_excluded(shape, is_frugal=True)

    def _without_excluded(self, first: Shape, is_frugal: bool) -> list[Shape]:
        """`_settled`'s narrow result, found by trying each way to fail each schema.

        Raises `_TooManyWays` if that gives many shapes. With `is_frugal` it does not,
        and tries only the ways of the best rank.
        """
        done: list[Shape] = []
        waiting, refusals, steps = [first], [], 0
        while waiting:
            shape = waiting.pop()
            if not shape.excluded or shape.values is not None:
                done += [s for s in self._settled(shape, False) if s not in done]
                continue
            schema = shape.excluded[-1].target
            shape = shape._replace(excluded=shape.excluded[:-1])
            shared = self._under([shape._replace(excluded=())], schema, True)
            if all(self._is_empty(part, True) for part in shared):
                waiting.append(shape)
                continue
            ranked: dict[int, list[Shape]] = {}
            for way in ways_to_fail(shape, schema, self.accepts):
                if not isinstance(way, Way):
                    refusals.append(way)
                    continue
                start = way.shape.with_few_witnesses(
                    1 if is_frugal else _MOST_WITNESSES
                )
                for part in self._under_all([start], way.goal, False):
                    if not self._is_empty(part, False):
                        ranked.setdefault(way.rank if is_frugal else 1, []).append(part)
            if ranked:
                waiting += reversed(
                    ranked[0][:1] if 0 in ranked else ranked[min(ranked)]
                )
            steps += 1
            if not is_frugal and len(done) + len(waiting) > _MOST_SHAPES_WITH_EVERY_WAY:
                raise _TooManyWays
            if len(done) > _MOST_SHAPES or steps > 8 * _MOST_SHAPES:
                raise _too_many(first.excluded[0], "")
        if refusals and not done:
            raise refusals[0]
        return [each for shape in done for each in self._with_each_witness(shape)]

    def _with_each_witness(self, shape: Shape) -> list[Shape]:
        """The shape, and its variants in which named keys serve as witnesses.

        A keyword that was applied after a witness was added may name a key that fits.
        """
        fitting = [
            [key for key in shape.named_keys() if self.accepts(witness.key, key)]
            for witness in shape.witnesses
        ]
        count = math.prod(len(keys) + 1 for keys in fitting)
        if len(fitting) > 1 and count > _MOST_SHAPES_WITH_EVERY_WAY:
            return self._with_each_witness(shape.with_few_witnesses(1))
        found = [shape._replace(witnesses=())]
        for witness, keys in zip(shape.witnesses, fitting, strict=True):
            found = [s._replace(witnesses=(*s.witnesses, witness)) for s in found] + [
                each.requiring(key).with_property(key, *witness.value)
                for each in found
                for key in keys
            ]
        return found

    def _is_empty(self, shape: Shape, is_wide: bool) -> bool:
        """Whether the shape surely has no value that could be written."""
        if shape.values is not None:
            return not shape.values
        if shape.most is not None and shape.most < max(
            shape.least, len(shape.required)
        ):
            return True
        if shape.kind == "number":
            return not numbers.intervals(shape, is_wide)
        if shape.kind == "string":
            return strings.contents(shape, is_wide) is NOTHING
        if shape.key_names and not all(
            self.accepts(shape.key_names, k, is_wide) for k in shape.required
        ):
            return True
        goals = [shape.value_goal(key) for key in shape.required]
        if shape.kind == "array":
            count = min(shape.least, len(shape.prefix) + 1)
            goals += [shape.item_goal(index) for index in range(count)]
            goals += [
                (*shape.items, part.schema)
                for part in shape.contains
                if part.least and part.start >= len(shape.prefix)
            ]
        goals += [self._value_of(witness, shape) for witness in shape.witnesses]
        return any(self._has_no_value(goal, is_wide) for goal in goals)

    def _value_of(self, witness: Witness, shape: Shape) -> Goal:
        """What the witness's value must satisfy, whichever key serves as it."""
        by_rule = [
            rule.value
            for rule in shape.rules
            if not rule.patterns
            # The rule spares the keys that it names, and one of those may serve.
            and not any(self.accepts(witness.key, key, True) for key in rule.names)
        ]
        return (*by_rule, *witness.value)

    def _has_no_value(self, goal: Goal, is_wide: bool) -> bool:
        """Whether the goal of a nested value surely has none. False in doubt."""
        # A narrow look deep inside would cost more than the shapes that it saves.
        is_wide = is_wide or bool(self._looking_at)
        if (goal, is_wide) not in self._empty:
            if (found := self._look_at(goal, is_wide)) is None:
                return False
            self._looking_at.append(goal)
            try:
                self._empty[goal, is_wide] = all(
                    self._is_empty(s, is_wide) for s in found
                )
            finally:
                self._looking_at.pop()
        return self._empty[goal, is_wide]

    def _look_at(self, goal: Goal, is_wide: bool) -> list[Shape] | None:
        """The shapes of a nested value. None if recursive, too deep or refused."""
        if goal in self._looking_at or len(self._looking_at) >= _DEEPEST_LOOK:
            return None
        self._looking_at.append(goal)
        try:
            return self.shapes_of(goal, is_wide)
        except Refusal:
            return None
        finally:
            self._looking_at.pop()


def simplified(goal: Goal) -> Goal:
    """The goal with plain references followed, and no empty or repeated schema."""
    targets = [schema.target for schema in goal]
    return tuple(dict.fromkeys([schema for schema in targets if schema.keywords]))


def _with_lists_joined(found: list[Shape]) -> list[Shape]:
    """The shapes, all of one kind, with one for all that only list their values."""
    lists = [s for s in found if s.values is not None and not s.excluded]
    if len(lists) < 2:
        return found
    values = tuple(value for shape in lists for value in shape.values or ())
    others = [s for s in found if s.values is None or s.excluded]
    return [Shape(found[0].kind, values), *others]


def _has_kind(keywords: dict[str, Any], kind: str) -> bool:
    types = keywords.get("type", (kind,))
    return kind in types or (kind == "number" and "integer" in types)


def _closed(shape: Shape, start: int) -> Shape:
    """The shape under an `unevaluatedProperties` or `unevaluatedItems`.

    The keyword is that of `shape.included[start]`. That schema and the later ones say
    which keys or items count as evaluated. So only one branch of an `anyOf` counts, and
    `contains` and `dependencies` do not.
    """
    schema, *inner = schemas = shape.included[start:]
    name = _UNEVALUATED[shape.kind]
    rest = "items" if shape.kind == "array" else "additionalProperties"
    if any(rest in s.keywords for s in schemas) or any(
        name in s.keywords for s in inner
    ):
        return shape
    if shape.kind == "array":
        count = max(len(s.official_keywords.get("prefixItems", ())) for s in schemas)
        return shapes.with_items(shape, schema.keywords[name], count)
    rule = shapes.rule_for_other_keys(schemas, schema.keywords[name])
    return shape._replace(rules=(*shape.rules, rule))


def _too_many(schema: Schema, name: str) -> Refusal:
    return schema.refusal(
        name,
        f"its choices and conditions combine into over {_MOST_SHAPES} cases. Use "
        "fewer, or one anyOf whose branches are complete",
    )
