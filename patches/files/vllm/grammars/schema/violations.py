# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The ways in which a value can fail a schema, keyword by keyword."""

from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any, NamedTuple

from . import shapes
from .document import Refusal, Schema
from .formats import FORMATS
from .shapes import BOUNDS, SIZES, Contains, Goal, Shape, Witness

REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
# No grammar can make a value fail these. Each is given with the kind it applies to.
_NOT_NEGATED = {
    "multipleOf": "number",
    "uniqueItems": "array",
    "unevaluatedItems": "array",
    "unevaluatedProperties": "object",
}


class Way(NamedTuple):
    """One way to fail a schema: the values of `shape` that also satisfy `goal`."""

    shape: Shape
    goal: Goal = ()
    rank: int = 1
    """How far-fetched it is: lower is plainer.

    0 leaves out a key that the shape does not name, 2 adds such a key, and 1 is any
    other way.
    """


def ways_to_fail(
    shape: Shape, schema: Schema, accepts: Callable[[Goal, str], bool]
) -> Iterator[Way | Refusal]:
    """Each way for the shape's values to fail one of the schema's keywords.

    A way that cannot be enforced comes as a `Refusal`. The schema's `type` must admit
    the shape's kind, and the shape must not list its values. `accepts` says whether a
    string satisfies a goal.
    """
    for name, value in schema.official_keywords.items():
        if _NOT_NEGATED.get(name) == shape.kind and (value or name != "uniqueItems"):
            yield schema.refusal(
                name,
                "a value would have to fail it, under oneOf, not or if, and that "
                "cannot be enforced. Use anyOf, or tell the cases apart by a const",
            )
        yield from _of_any_kind(shape, schema, name, value)
        if shape.kind == "array":
            yield from _of_an_array(shape, schema, name, value)
        elif shape.kind == "object":
            yield from _of_an_object(shape, schema, name, accepts)


def constant(schema: Schema, value: Any) -> Schema:
    """A schema for just this array or object, made of `properties` and the like."""
    if isinstance(value, list):
        items = [schema.derive({"const": item}) for item in value]
        size = {"minItems": len(value), "maxItems": len(value)}
        return schema.derive({"type": ["array"], "prefixItems": items, **size})
    return schema.derive(
        {
            "type": ["object"],
            "properties": {k: schema.derive({"const": v}) for k, v in value.items()},
            "required": list(value),
            "additionalProperties": schema.document.never,
        }
    )


def listed_values(name: str, value: Any, kind: str) -> list[Any]:
    """Those values of a `const` or an `enum` that are of this kind."""
    values = [value] if name == "const" else value
    return [each for each in values if shapes.kind_of(each) == kind]


def _of_any_kind(shape: Shape, schema: Schema, name: str, value: Any) -> Iterator[Way]:
    size = SIZES.get(shape.kind)
    match shape.kind, name:
        case _, "allOf":
            yield from (Way(shape.without(each)) for each in value)
        case _ if name in REFERENCES:
            yield Way(shape.without(value))
        case _, "anyOf" | "oneOf":
            yield Way(shape.without(*value))
            if name == "oneOf":
                yield from (Way(shape, pair) for pair in combinations(value, 2))
        case _, "not":
            yield Way(shape, (value,))
        case _, "then" | "else" if condition := schema.keywords.get("if"):
            case = condition if name == "then" else condition.negation
            yield Way(shape.without(value), (case,))
        case "array" | "object", "const" | "enum":
            values = listed_values(name, value, shape.kind)
            yield Way(shape.without(*(constant(schema, each) for each in values)))
        case _, "const" | "enum":
            values = listed_values(name, value, shape.kind)
            yield Way(shape._replace(not_values=(*shape.not_values, *values)))
        case _ if name == f"min{size}" and value:
            yield Way(shape.with_size(most=value - 1))
        case _ if name == f"max{size}":
            yield Way(shape.with_size(least=value + 1))
        case "number", "type" if "number" not in value:
            yield Way(shapes.with_wholeness(shape, False))
        case "number", _ if name in BOUNDS:
            is_low, is_exclusive = BOUNDS[name]
            yield Way(shape.with_bound(value, not is_low, not is_exclusive))
        case "string", "pattern":
            shapes.check_pattern(schema, name, value)
            yield Way(shapes.with_pattern(shape, value, False))
        case "string", "format" if value in FORMATS:
            yield Way(shapes.with_format(shape, value, False, False))


def _of_an_array(shape: Shape, schema: Schema, name: str, value: Any) -> Iterator[Way]:
    def containing(part: Contains) -> Way:
        return Way(shape._replace(contains=(*shape.contains, part)))

    if name == "prefixItems":
        for index, item in enumerate(value):
            prefix = [*[schema.derive({})] * index, item.negation]
            wrong = schema.derive({"prefixItems": prefix, "minItems": index + 1})
            yield Way(shape, (wrong,))
    elif name == "items":
        start = len(schema.official_keywords.get("prefixItems", ()))
        yield containing(Contains(value.negation, start=start))
    elif name == "contains":
        wanted = shapes.contains_of(schema)
        if wanted.least:
            yield containing(Contains(value, 0, wanted.least - 1))
        if wanted.most is not None:
            yield containing(Contains(value, wanted.most + 1))


def _of_an_object(
    shape: Shape, schema: Schema, name: str, accepts: Callable[[Goal, str], bool]
) -> Iterator[Way]:
    value, never = schema.keywords[name], schema.document.never
    known = shape.named_keys()

    def with_wrong(key: str, wanted: Schema) -> Way:
        wrong = shape.requiring(key).with_property(key, wanted.negation)
        return Way(wrong, rank=1 if key in known else 2)

    def with_another(key: Schema, wanted: Schema) -> Way:
        unnamed = schema.derive({"enum": list(known)}).negation
        witness = Witness((key, unnamed), () if wanted is never else (wanted.negation,))
        return Way(shape._replace(witnesses=(*shape.witnesses, witness)), rank=2)

    match name:
        case "required":
            for key in value:
                yield Way(shape.with_property(key, never), rank=int(key in known))
        case "properties":
            yield from (with_wrong(key, each) for key, each in value.items())
        case "patternProperties" | "additionalProperties":
            for rule in shapes.key_rules(schema, name):
                yield from (with_wrong(k, rule.value) for k in known if rule.covers(k))
                tests = [schema.derive({"enum": sorted(rule.names)}).negation]
                for pattern, is_wanted in rule.patterns:
                    test = schema.derive({"pattern": pattern})
                    tests.append(test if is_wanted else test.negation)
                yield with_another(schema.derive({"allOf": tests}), rule.value)
        case "propertyNames":
            wrong = [key for key in known if accepts((value.negation,), key)]
            yield from (Way(shape.requiring(key)) for key in wrong)
            yield with_another(value.negation, never)
        case _ if name in DEPENDENCIES:
            for key, then in value.items():
                then = (
                    schema.derive({"required": then})
                    if isinstance(then, list)
                    else then
                )
                yield Way(
                    shape.requiring(key).without(then), rank=1 if key in known else 2
                )
