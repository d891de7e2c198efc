# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`Shape`, a set of values of one JSON type, and how each keyword narrows it."""

import json
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from ..memos import memo
from ..regex_reader import containing_a_match, in_pythons_spelling
from .document import KINDS, Schema
from .formats import FORMATS

Goal = tuple[Schema, ...]
"""Schemas that a value must all satisfy."""
Bound = tuple[Fraction, bool]
"""A minimum or maximum, and whether it is exclusive."""


class KeyRule(NamedTuple):
    """The schema for the values of some keys, as `additionalProperties` gives one.

    It covers each key that is not in `names`, and that matches or misses each of the
    `patterns`, as the flag beside it says.
    """

    names: frozenset[str]
    patterns: tuple[tuple[str, bool], ...]
    value: Schema

    def covers(self, key: str) -> bool:
        """Whether the rule applies to this key."""
        return key not in self.names and all(
            has_match(pattern, key) == is_wanted for pattern, is_wanted in self.patterns
        )


class Contains(NamedTuple):
    """Asks for `least` to `most` items, from index `start` on, that fit `schema`."""

    schema: Schema
    least: int = 1
    most: int | None = None
    start: int = 0


class Witness(NamedTuple):
    """Asks an object for some key that satisfies `key`, with a value for `value`.

    That is how an object fails `additionalProperties`, say, under a `not`. The key is
    none that was named by then, but a keyword that is applied later may name it.
    """

    key: Goal
    value: Goal


class Shape(NamedTuple):
    """The values of one JSON type that meet all the conditions in these fields.

    After the general fields come those of numbers and strings, of arrays, and of
    objects. Each method that gives a shape gives a new one.
    """

    kind: str
    values: tuple[Any, ...] | None = None
    """All of its values, where they are listed. Always None for arrays and objects."""
    least: int = 0
    """The fewest characters, items or keys. `most` is the most."""
    most: int | None = None
    excluded: Goal = ()
    """Schemas that its values must fail. `Algebra` has yet to work out how."""
    included: Goal = ()
    """The document's schemas that have been applied to it, in order."""
    constant: str | None = None
    """Its one value as JSON, for an array or object from `const` or `enum`."""

    not_values: tuple[Any, ...] = ()
    low: Bound | None = None
    high: Bound | None = None
    is_integer: bool | None = None
    multiples: tuple[Schema, ...] = ()
    """The schemas whose `multipleOf` applies."""
    patterns: tuple[tuple[str, bool], ...] = ()
    """Each with True if a string must match it, and False if it must not."""
    formats: tuple[tuple[str, bool], ...] = ()

    prefix: tuple[Goal, ...] = ()
    items: Goal = ()
    contains: tuple[Contains, ...] = ()
    unique: Schema | None = None
    """The schema that asked for `uniqueItems`, if one did."""

    properties: Mapping[str, Goal] = {}
    required: tuple[str, ...] = ()
    rules: tuple[KeyRule, ...] = ()
    key_names: Goal = ()
    """The goal of the keys themselves, from `propertyNames`."""
    needs: tuple[tuple[str, str], ...] = ()
    """Pairs of keys. An object that has the first must have the second."""
    witnesses: tuple[Witness, ...] = ()
    """Keys that must be there, of any fitting name. One key may serve as several."""

    def item_goal(self, index: int) -> Goal:
        """The goal of an array's item at this index."""
        return self.prefix[index] if index < len(self.prefix) else self.items

    def value_goal(self, key: str) -> Goal:
        """The goal of an object's value under this key."""
        if not self.rules:
            return self.properties.get(key, ())
        by_rule = [rule.value for rule in self.rules if rule.covers(key)]
        return (*self.properties.get(key, ()), *by_rule)

    def named_keys(self) -> dict[str, None]:
        """The keys that some keyword names, in the order in which they are written."""
        linked = [key for pair in self.needs for key in reversed(pair)]
        return dict.fromkeys((*self.properties, *self.required, *linked))

    def with_property(self, key: str, *schemas: Schema) -> "Shape":
        goal = (*self.properties.get(key, ()), *schemas)
        return self._replace(properties={**self.properties, key: goal})

    def requiring(self, *keys: str) -> "Shape":
        return self._replace(required=tuple(dict.fromkeys((*self.required, *keys))))

    def without(self, *schemas: Schema) -> "Shape":
        return self._replace(excluded=(*self.excluded, *schemas))

    def with_few_witnesses(self, most: int) -> "Shape":
        """The shape with at most that many: one key serves as all the last ones."""
        if len(self.witnesses) <= most:
            return self
        kept, others = self.witnesses[: most - 1], self.witnesses[most - 1 :]
        return self._replace(witnesses=(*kept, joined(*others)))

    def with_size(self, least: int = 0, most: int | None = None) -> "Shape":
        """The shape's values that have that many characters, items or keys."""
        limits = [limit for limit in (self.most, most) if limit is not None]
        shape = self._replace(
            least=max(self.least, least), most=min(limits, default=None)
        )
        return _keeping(
            shape, lambda v: least <= len(v) <= (len(v) if most is None else most)
        )

    def with_bound(
        self, number: float | Fraction, is_low: bool, is_exclusive: bool
    ) -> "Shape":
        """The shape's numbers within a minimum (`is_low`) or a maximum."""
        sign, bound = 1 if is_low else -1, (exact(number), is_exclusive)
        if self.values is not None:
            wanted = (sign * bound[0], is_exclusive)
            return _keeping(self, lambda v: (sign * exact(v), False) >= wanted)
        old = (self.low if is_low else self.high) or bound
        bound = max(old, bound, key=lambda each: (sign * each[0], each[1]))
        return self._replace(low=bound) if is_low else self._replace(high=bound)


EVERY_VALUE = [
    Shape(kind, {"null": (None,), "boolean": (True, False)}.get(kind)) for kind in KINDS
]
BOUNDS = {
    "minimum": (True, False),
    "exclusiveMinimum": (True, True),
    "maximum": (False, False),
    "exclusiveMaximum": (False, True),
}
"""For each keyword, whether it is a lower bound and whether it is exclusive."""
SIZES = {"string": "Length", "array": "Items", "object": "Properties"}
"""For each kind that has a size, how its `min...` and `max...` keywords end."""


def joined(*witnesses: Witness) -> Witness:
    """The witness that asks for one key with all that these ask for."""
    keys, values = zip(*witnesses, strict=True)
    return Witness(sum(keys, ()), sum(values, ()))


def exact(number: float | Fraction) -> Fraction:
    """The number as the fraction that its decimal spelling means: 0.1 is 1/10."""
    return Fraction(str(number))


def kind_of(value: Any) -> str:
    """The JSON type of a value."""
    kinds = {bool: "boolean", str: "string", list: "array", dict: "object"}
    return "null" if value is None else kinds.get(type(value), "number")


def canonical_json(value: Any) -> str:
    """The value's JSON, in one spelling for all values that JSON Schema calls equal."""
    exactly = json.loads(json.dumps(value), parse_float=_whole_if_possible)
    return json.dumps(exactly, sort_keys=True)


def _whole_if_possible(number: str) -> float:
    return int(float(number)) if float(number).is_integer() else float(number)


def has_match(pattern: str, string: str) -> bool:
    """Whether a schema's pattern accepts the string."""
    return _compiled(pattern).search(string) is not None


@memo
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(in_pythons_spelling(pattern))


def rule_for_other_keys(schemas: Goal, value: Schema) -> KeyRule:
    """The rule that gives `value` to keys outside these schemas' names and patterns."""
    names = [key for each in schemas for key in each.keywords.get("properties", ())]
    patterns = [p for s in schemas for p in s.keywords.get("patternProperties", ())]
    return KeyRule(frozenset(names), tuple((p, False) for p in patterns), value)


def with_values(shape: Shape, values: list[Any], is_wide: bool) -> Shape:
    """The shape that lists those of the scalar `values` which are in this shape."""
    if shape.values is not None:
        wanted = set(values)
        return _keeping(shape, wanted.__contains__)
    listed = Shape(shape.kind, tuple(dict.fromkeys(values)), excluded=shape.excluded)
    if shape.kind == "string":
        listed = listed.with_size(shape.least, shape.most)
    for bound, is_low in ((shape.low, True), (shape.high, False)):
        if bound:
            listed = listed.with_bound(bound[0], is_low, bound[1])
    for pattern, is_wanted in shape.patterns:
        listed = with_pattern(listed, pattern, is_wanted)
    for name, is_wanted in shape.formats:
        listed = with_format(listed, name, is_wanted, is_wide)
    for schema in shape.multiples:
        listed = _with_multiple(listed, schema)
    if shape.is_integer is not None:
        listed = with_wholeness(listed, shape.is_integer)
    banned = set(shape.not_values)
    return _keeping(listed, lambda v: v not in banned)


def with_wholeness(shape: Shape, is_integer: bool) -> Shape:
    """The shape's integers if `is_integer`, and otherwise its other numbers."""
    if shape.values is not None:
        return _keeping(shape, lambda v: (v == int(v)) == is_integer)
    if shape.is_integer == (not is_integer):
        return shape._replace(values=())
    return shape._replace(is_integer=is_integer)


def with_pattern(shape: Shape, pattern: str, is_wanted: bool) -> Shape:
    """The shape's strings that match if `is_wanted`, or else those that do not."""
    if shape.values is not None:
        return _keeping(shape, lambda v: has_match(pattern, v) == is_wanted)
    return shape._replace(patterns=(*shape.patterns, (pattern, is_wanted)))


def with_format(shape: Shape, name: str, is_wanted: bool, is_wide: bool) -> Shape:
    """The shape's strings that have the format if `is_wanted`, or else that lack it."""
    if shape.values is None:
        return shape._replace(formats=(*shape.formats, (name, is_wanted)))
    pattern = FORMATS[name].pattern(is_wide == is_wanted)
    return _keeping(shape, lambda v: bool(re.fullmatch(pattern, v)) == is_wanted)


def narrowed(
    shape: Shape, schema: Schema, name: str, value: Any, is_wide: bool
) -> Shape:
    """The shape's values that satisfy the schema's keyword `name`.

    A keyword that offers a choice, or is for another kind, leaves the shape as it is.
    """
    size = SIZES.get(shape.kind)
    match shape.kind, name:
        case "number", "type" if "number" not in value:
            return with_wholeness(shape, True)
        case "number", "multipleOf":
            return _with_multiple(shape, schema)
        case "number", _ if name in BOUNDS:
            return shape.with_bound(value, *BOUNDS[name])
        case _ if name == f"min{size}":
            return shape.with_size(least=value)
        case _ if name == f"max{size}":
            return shape.with_size(most=value)
        case "string", "pattern":
            check_pattern(schema, name, value)
            if word := re.fullmatch(r"\^([\w -]+)\$", value):  # It is one fixed word.
                words = [word[1], f"{word[1]}\n"] if is_wide else [word[1]]
                return with_values(shape, words, is_wide)
            return with_pattern(shape, value, True)
        case "string", "format" if value in FORMATS:
            return with_format(shape, value, True, is_wide)
        case "array", "prefixItems":
            count = max(len(value), len(shape.prefix))
            goals = ((*shape.item_goal(i), *value[i : i + 1]) for i in range(count))
            return shape._replace(prefix=tuple(goals))
        case "array", "items":
            return with_items(
                shape, value, len(schema.official_keywords.get("prefixItems", ()))
            )
        case "array", "contains":
            return shape._replace(contains=(*shape.contains, contains_of(schema)))
        case "array", "uniqueItems" if value:
            return shape._replace(unique=schema)
        case "object", "properties":
            new = {k: (*shape.properties.get(k, ()), v) for k, v in value.items()}
            return shape._replace(properties={**shape.properties, **new})
        case "object", "required":
            return shape.requiring(*value)
        case "object", "patternProperties" | "additionalProperties":
            # As in llguidance, either keyword gives the properties their place.
            named = dict.fromkeys(schema.keywords.get("properties", ()), ())
            return shape._replace(
                properties={**shape.properties, **named, **shape.properties},
                rules=(*shape.rules, *key_rules(schema, name)),
            )
        case "object", "propertyNames":
            return shape._replace(key_names=(*shape.key_names, value))
    return shape


def with_items(shape: Shape, schema: Schema, start: int) -> Shape:
    """The shape's arrays whose items from `start` on satisfy the schema."""
    goals = (shape.item_goal(i) for i in range(max(start, len(shape.prefix))))
    prefix = tuple(g if i < start else (*g, schema) for i, g in enumerate(goals))
    return shape._replace(prefix=prefix, items=(*shape.items, schema))


def contains_of(schema: Schema) -> Contains:
    """The schema's `contains` with its counts, which drafts before 2019 ignore."""
    official = schema.official_keywords
    least, most = official.get("minContains", 1), official.get("maxContains")
    return Contains(schema.keywords["contains"], least, most)


def key_rules(schema: Schema, name: str) -> list[KeyRule]:
    """The rules of the schema's `patternProperties` or `additionalProperties`."""
    patterns = schema.keywords.get("patternProperties", {})
    for pattern in patterns:
        check_pattern(schema, "patternProperties", pattern)
    if name == "additionalProperties":
        return [rule_for_other_keys((schema,), schema.keywords[name])]
    return [KeyRule(frozenset(), ((p, True),), v) for p, v in patterns.items()]


def check_pattern(schema: Schema, name: str, pattern: str) -> None:
    """Raises `Refusal`, with the place, if the pattern cannot be enforced."""
    try:
        containing_a_match(pattern, False)
    except ValueError as e:
        raise schema.refusal(name, f"in {pattern!r:.100}: {e}") from None


def _with_multiple(shape: Shape, schema: Schema) -> Shape:
    if shape.values is None:
        return shape._replace(multiples=(*shape.multiples, schema))
    step = exact(schema.keywords["multipleOf"])
    return _keeping(shape, lambda v: exact(v) % step == 0)


def _keeping(shape: Shape, test: Any) -> Shape:
    """The shape with only the listed values that pass the test, if it lists any."""
    if shape.values is None:
        return shape
    return shape._replace(values=tuple(filter(test, shape.values)))
