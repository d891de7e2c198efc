# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Reads a schema's parts, and gives every draft's keywords one spelling."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT4, DRAFT6, DRAFT7, DRAFT201909, DRAFT202012

from ..regex_reader import stock_dialect

KINDS = ("null", "boolean", "number", "string", "array", "object")
OPENING_KEYWORDS = {"additionalProperties", "unevaluatedProperties", "propertyNames"}
"""The keywords by which a schema speaks of keys that it does not declare."""

# The drafts, by a piece of their `$schema` address. Draft 3 is read as draft 4: its ids
# are the same, and its own keywords clash with no later one.
_DRAFTS = {
    "draft-03": (4, DRAFT4),
    "draft-04": (4, DRAFT4),
    "draft-06": (6, DRAFT6),
    "draft-07": (7, DRAFT7),
    "2019-09": (2019, DRAFT201909),
    "2020-12": (2020, DRAFT202012),
}
# What each keyword takes, and the first draft that has it.
_KEYWORDS = {
    name: (form, draft)
    for (form, draft), names in {
        ("a schema", 4): "not items additionalItems additionalProperties",
        ("a schema", 6): "contains propertyNames",
        ("a schema", 7): "if then else",
        ("a schema", 2019): "unevaluatedItems unevaluatedProperties",
        ("a list of schemas", 4): "allOf anyOf oneOf extends",
        ("a list of schemas", 2020): "prefixItems",
        ("an object of schemas", 4): "properties patternProperties",
        ("an object", 4): "dependencies",
        ("an object", 2019): "dependentRequired dependentSchemas",
        ("a list", 4): "enum",
        ("a list of strings", 4): "required type disallow",
        ("a string", 4): "$ref $dynamicRef $recursiveRef pattern format",
        ("a number", 4): "minimum maximum exclusiveMinimum exclusiveMaximum",
        ("a number above 0", 4): "multipleOf divisibleBy",
        (
            "a count",
            4,
        ): "minLength maxLength minItems maxItems minProperties maxProperties",
        ("a count", 2019): "minContains maxContains",
        ("true or false", 4): "uniqueItems",
        ("any value", 6): "const",
    }.items()
    for name in names.split()
}
_LAST_DRAFT = {"dependencies": 7}
_NOT_IN_A_LEAF = frozenset(
    name
    for name, (form, _) in _KEYWORDS.items()
    if "schema" in form or "object" in form or name.startswith("$")
)
# The keywords from which xgrammar infers a type, the first type winning.
_KIND_FROM = {
    "object": ("properties", "additionalProperties", "unevaluatedProperties"),
    "array": ("items", "prefixItems", "unevaluatedItems"),
}
_INSIDE_A_VALUE = ("patternProperties", *_KIND_FROM["object"], *_KIND_FROM["array"])
_PATTERN_PARTS = re.compile(r"\\.|\[(?:\\.|[^]\\])*\]|[$^]")
_IN_A_BARE_OBJECT = {
    *("type", "title", "description", "default", "examples", "$comment", "$schema"),
    *("deprecated", "readOnly", "writeOnly"),
}


_Scope = Mapping[str, tuple[Any, Any]]
"""By name, the outermost `$dynamicAnchor` on the way to a part, and its resolver."""
_NO_SCOPE: _Scope = {}


class Refusal(ValueError):
    """A schema is wrong, or cannot be enforced. The message has the JSON path."""


class NoValue(Refusal):
    """No value can be generated for a schema."""


class Strictness(NamedTuple):
    """What xgrammar's strict mode reads into a subschema. It only ever narrows."""

    followed: tuple[str, ...] = ()
    """The keywords whose subschemas are read strictly too."""
    kind: str | None = None
    """The only kind of value, for a subschema without a `type`."""
    has_no_other_keys: bool = False
    has_no_other_items: bool = False
    pattern: str | None = None
    """The `pattern` with anchors, if it has none and must match the whole string."""


LENIENT = Strictness()
"""JSON Schema's own reading."""


class Schema:
    """A subschema of a document, or one that the compiler made with `derive`."""

    def __init__(
        self,
        document: "Document",
        contents: Any,
        resolver: Any,
        keywords: dict[str, Any] | None = None,
        strictness: Strictness = LENIENT,
        scope: _Scope = _NO_SCOPE,
    ) -> None:
        self.document, self.contents, self._resolver = document, contents, resolver
        self.strictness, self._scope = strictness, scope
        self.is_derived = keywords is not None
        if keywords is not None:
            self.keywords = keywords

    @cached_property
    def keywords(self) -> dict[str, Any]:
        """The keywords that assert something, with each subschema as a `Schema`.

        Raises `Refusal` for a value of the wrong type.
        """
        if isinstance(self.contents, bool):
            return {} if self.contents else {"enum": []}
        given = {k: v for k, v in self.contents.items() if k in _KEYWORDS}
        if len(given) > 1 or "$ref" not in given:
            given = _in_todays_spelling(given)
        if "type" in given and self.document.is_nullable(self.contents):
            given["type"] = [*given["type"], "null"]
        found = {name: self._read(name, value) for name, value in given.items()}
        if "disallow" in found:
            found["not"] = self.derive({"type": found.pop("disallow")})
        return found

    @cached_property
    def official_keywords(self) -> dict[str, Any]:
        """The `keywords` that the document's draft has. Validators ignore the rest."""
        draft = self.document.draft
        if self.is_derived or not self.document.names_a_draft:
            return self.keywords
        if "$ref" in self.keywords and draft <= 7:
            return {"$ref": self.keywords["$ref"]}
        return {
            name: value
            for name, value in self.keywords.items()
            if _KEYWORDS[name][1] <= draft <= _LAST_DRAFT.get(name, draft)
            or (name == "prefixItems" and name not in self.contents)
        }

    @cached_property
    def negation(self) -> "Schema":
        """The schema of the values that fail this one."""
        return self.derive({"not": self})

    @property
    def lenient(self) -> "Schema":
        """The same schema, with nothing read into it or into its parts."""
        if self.strictness == LENIENT:
            return self
        return self.document.schema(self.contents, self._resolver, LENIENT, self._scope)

    @cached_property
    def target(self) -> "Schema":
        """The schema that this one stands for: itself, unless it is only a `$ref`."""
        seen, schema = set(), self
        while schema.keywords.keys() == {"$ref"}:
            if schema in seen:
                raise self.refusal("$ref", "it leads back to itself. Give it a value")
            seen.add(schema)
            schema = schema.keywords["$ref"]
        return schema

    def derive(self, keywords: dict[str, Any]) -> "Schema":
        """A schema with these keywords, whose errors name this one's place."""
        return self.document.derived(self.contents, keywords)

    def refusal(self, keyword: str, cause: str) -> Refusal:
        """The error for this keyword, or for the whole schema if it is empty."""
        steps = [*self.document.path_to(self.contents), *filter(None, [keyword])]
        return Refusal(f"at ${''.join(map(_path_step, steps))}: {cause}")

    def _read(self, name: str, value: Any) -> Any:
        """A keyword's value, checked, with each subschema in it as a `Schema`."""
        form = _KEYWORDS[name][0]
        if not _has_form(value, form):
            got = json.dumps(value, ensure_ascii=False)
            raise self.refusal(name, f"it must be {form}, got {got:.60}")
        if name in ("type", "disallow"):
            if unknown := set(value) - {*KINDS, "integer"}:
                known = ", ".join([*KINDS, "integer"])
                raise self.refusal(name, f"{min(unknown)!r:.60} is not one of {known}")
        elif name.startswith("$"):
            return self._follow(name, value)
        elif form == "a schema":
            return self._child(name, value)
        elif form == "a list of schemas":
            return [self._child(name, each) for each in value]
        elif form == "an object of schemas":
            return {key: self._child(name, each) for key, each in value.items()}
        elif form == "an object":
            return {key: self._dependency(name, each) for key, each in value.items()}
        return int(value) if form == "a count" else value

    def _dependency(self, name: str, value: Any) -> "list[str] | Schema":
        if _has_form(value, "a schema"):
            return self._child(name, value)
        if not _has_form(keys := _as_list(value), "a list of strings"):
            raise self.refusal(name, "each entry must be a schema or a list of keys")
        return keys

    def _child(self, name: str, contents: Any) -> "Schema":
        resolver = self._resolver
        if isinstance(contents, dict) and isinstance(
            contents.get("id" if self.document.draft == 4 else "$id"), str
        ):
            resource = self.document.specification.create_resource(contents)
            resolver = resolver.in_subresource(resource)
        return self._inner(name, contents, resolver)

    def _inner(self, name: str, contents: Any, resolver: Any) -> "Schema":
        """The subschema that this one's keyword `name` leads to."""
        is_followed = name in self.strictness.followed
        strictness = _strictness(contents, name) if is_followed else LENIENT
        if self.document.is_lossless and strictness != LENIENT:
            has_keys = contents.get("properties") or contents.get("patternProperties")
            is_closed = strictness.has_no_other_keys and bool(has_keys)
            strictness = strictness._replace(has_no_other_keys=is_closed, pattern=None)
        return self.document.schema(contents, resolver, strictness, self._scope)

    def _follow(self, name: str, reference: str) -> "Schema":
        """The schema that a reference points to. Raises `Refusal` if there is none."""
        try:
            found = self.document.look_up(self._resolver, reference)
        except (Unresolvable, ValueError, TypeError, AttributeError):
            found = None
        if found is None or not _has_form(found.contents, "a schema"):
            raise self.refusal(
                name,
                f"{reference!r:.100} is no schema in this document. Nothing is "
                "fetched, so put it under $defs",
            )
        target = found.contents if isinstance(found.contents, dict) else {}
        if name == "$recursiveRef" and target.get("$recursiveAnchor"):
            parts = self.document.parts()
            if sum(bool(part.get("$recursiveAnchor")) for part, _ in parts) > 1:
                raise self.refusal(name, "it has more than one target. Use $ref")
        anchor = reference.partition("#")[2]
        is_dynamic = name == "$dynamicRef" and target.get("$dynamicAnchor") == anchor
        if is_dynamic and anchor in self._scope:
            return self._inner(name, *self._scope[anchor])
        return self._inner(name, found.contents, found.resolver)


class Document:
    """A whole JSON Schema. Each part is read only when it is first needed.

    With `is_strict`, parts have the `Strictness` that xgrammar gives them. With
    `is_lossless` too, a `pattern` may match anywhere, and an inner object that declares
    no key may have any.
    """

    def __init__(
        self,
        contents: dict[str, Any],
        is_strict: bool = False,
        is_lossless: bool = False,
    ) -> None:
        self._contents, self.is_lossless = contents, is_lossless
        named = str(contents.get("$schema"))
        self.names_a_draft = any(part in named for part in _DRAFTS)
        self.draft, self.specification = next(
            (draft for part, draft in _DRAFTS.items() if part in named),
            _DRAFTS["2020-12"],
        )
        self._schemas: dict[object, Schema] = {}
        self._references: dict[tuple[int, str], tuple[Any, Any]] = {}
        for name in ("id", "$id"):
            if not isinstance(contents.get(name, ""), str):
                del contents[name]
        self._text = json.dumps(contents)
        resource = self.specification.create_resource(contents)
        registry: Registry[Any] = Registry()
        self.root = self.schema(
            contents,
            registry.resolver_with_root(resource),
            _strictness(contents, "") if is_strict else LENIENT,
        )
        self.never = self.schema(False, None)

    def schema(
        self,
        contents: Any,
        resolver: Any,
        strictness: Strictness = LENIENT,
        scope: _Scope = _NO_SCOPE,
    ) -> Schema:
        """The `Schema` for a part of the document, the same object each time.

        Equal parts without subschemas share one, so that they are compiled once.
        """
        if anchors := self._dynamic_anchors.get(id(contents)):
            scope = {name: (part, resolver) for name, part in anchors.items()} | {
                **scope
            }
        targets = frozenset(id(part) for part, _ in scope.values()) if scope else None
        key: object = (id(contents), strictness, targets)
        if isinstance(contents, dict) and _NOT_IN_A_LEAF.isdisjoint(contents):
            given = [each for each in contents.items() if each[0] in _KEYWORDS]
            key = (repr(given), self.is_nullable(contents), strictness)
        if key not in self._schemas:
            self._schemas[key] = Schema(
                self, contents, resolver, None, strictness, scope
            )
        return self._schemas[key]

    def is_nullable(self, contents: dict[str, Any]) -> bool:
        """Whether the part has OpenAPI's `nullable`, which no draft has.

        As in OpenAPI 3.0.3, it only adds null to the `type` beside it. An `enum`, a
        `$ref` or an `allOf` may still rule null out.
        """
        return contents.get("nullable") is True and not self.names_a_draft

    def derived(self, place: Any, keywords: dict[str, Any]) -> Schema:
        """The `Schema` with these keywords for this part, the same object each time.

        Schemas compare by identity. With a new one each time, a recursive schema would
        seem to have a new goal at every depth, and its rules would never end.
        """
        # The `repr` of a subschema has its address, and `_schemas` keeps it alive.
        key = (id(place), repr(keywords))
        if key not in self._schemas:
            self._schemas[key] = Schema(self, place, None, keywords)
        return self._schemas[key]

    def look_up(self, resolver: Any, reference: str) -> Any:
        """What `resolver.lookup` finds for the reference, remembered.

        Where no inner `$id` can change the base, the result has the same resolver, so
        that later references hit the cache too.
        """
        key = (id(resolver), reference)
        if key not in self._references:
            found = resolver.lookup(reference)
            if reference.startswith("#/") and not self._has_inner_ids:
                found = SimpleNamespace(contents=found.contents, resolver=resolver)
            # Holding the resolver keeps another object from getting its `id`.
            self._references[key] = (found, resolver)
        return self._references[key][0]

    @cached_property
    def has_unevaluated(self) -> bool:
        """Whether any part has `unevaluatedProperties` or `unevaluatedItems`."""
        names = ("unevaluatedProperties", "unevaluatedItems")
        return any(part.keys() & names for part, _ in self.parts())

    @cached_property
    def _dynamic_anchors(self) -> dict[int, dict[str, Any]]:
        """By each part's `id`, the `$dynamicAnchor`s that are under the same `$id`."""
        found: dict[int, dict[str, Any]] = {}
        if '"$dynamicAnchor"' not in self._text:
            return found
        resources: dict[tuple[str | int, ...], dict[str, Any]] = {}
        for part, path in self.parts():
            if not path or isinstance(part.get("$id"), str):
                resources[path] = {}
            around = (path[:n] for n in range(len(path), -1, -1))
            found[id(part)] = next(resources[p] for p in around if p in resources)
            if isinstance(name := part.get("$dynamicAnchor"), str):
                found[id(part)][name] = part
        return found

    @cached_property
    def _has_inner_ids(self) -> bool:
        name = '"id": "' if self.draft == 4 else '"$id": "'
        at_the_top = isinstance(self._contents.get(name[1:-4]), str)
        return self._text.count(name) > at_the_top

    def parts(self) -> Iterator[tuple[dict[str, Any], tuple[str | int, ...]]]:
        """Each JSON object in the document, with the keys that lead to it."""
        waiting: list[tuple[Any, tuple[str | int, ...]]] = [(self._contents, ())]
        for part, path in waiting:
            if isinstance(part, dict):
                yield part, path
                waiting += [(value, (*path, key)) for key, value in part.items()]
            elif isinstance(part, list):
                waiting += [(value, (*path, i)) for i, value in enumerate(part)]

    def path_to(self, contents: object) -> tuple[str | int, ...]:
        """The keys that lead to a part."""
        return next((path for part, path in self.parts() if part is contents), ())


def _strictness(contents: Any, under: str) -> Strictness:
    """How xgrammar reads a subschema that it has reached by the keyword `under`.

    It reads only the first of `$ref`, `const`, `enum`, `anyOf`, `oneOf` and `allOf`
    that is there, and the other keywords only if none is.
    """
    if not isinstance(contents, dict):
        return LENIENT
    for name in ("$ref", "const", "enum", "anyOf", "oneOf", "allOf"):
        match name, contents.get(name):
            case "$ref", str(address) if address[:2] in ("#", "#/"):
                return Strictness((name,))
            case ("anyOf" | "oneOf", list()) | ("allOf", [_]):
                return Strictness((name,))
            case _ if name in contents:
                return LENIENT
    kind, kinds = None, _as_list(contents.get("type", []))
    if "type" not in contents:
        fitting = (k for k, names in _KIND_FROM.items() if contents.keys() & names)
        kinds = [kind := next(fitting, None)]
    pattern = _anchored(contents) if "string" in kinds else None
    if "object" not in kinds and "array" not in kinds:
        return Strictness(pattern=pattern)
    is_bare = contents.keys() <= _IN_A_BARE_OBJECT and under not in ("$ref", "allOf")
    is_open = is_bare or not OPENING_KEYWORDS.isdisjoint(contents)
    if "properties" not in contents and _needs_outlines(contents):
        is_open = True
    is_tuple = contents.keys() & _KIND_FROM["array"] == {"prefixItems"}
    return Strictness(_INSIDE_A_VALUE, kind, not is_open, is_tuple, pattern)


def _anchored(contents: dict[str, Any]) -> str | None:
    """The pattern for the whole string, or None to let it match anywhere.

    xgrammar takes every pattern for the whole string. One with an anchor, such as
    `^https://`, is clearly not meant so.
    """
    pattern = contents.get("pattern")
    if not (pattern and isinstance(pattern, str)) or "format" in contents:
        return None
    is_anchored = any(part in ("^", "$") for part in _PATTERN_PARTS.findall(pattern))
    is_whole = not is_anchored and stock_dialect(pattern) == "xgrammar"
    return f"^(?:{pattern})$" if is_whole else None


def _needs_outlines(contents: dict[str, Any]) -> bool:
    """Whether the key patterns make stock use outlines, which ignores them."""
    patterns = contents.get("patternProperties")
    if not isinstance(patterns, dict):
        return False
    return len(patterns) > 1 or stock_dialect("".join(patterns)) != "xgrammar"


def _in_todays_spelling(given: dict[str, Any]) -> dict[str, Any]:
    """`given`, changed in place, with older drafts' keywords as 2020-12 has them."""
    for bound, flag in (
        ("minimum", "exclusiveMinimum"),
        ("maximum", "exclusiveMaximum"),
    ):
        if isinstance(given.get(flag), bool) and given.pop(flag) and bound in given:
            given[flag] = given.pop(bound)
    rest = given.pop("additionalItems", None)
    if isinstance(given.get("items"), list):
        given["prefixItems"] = given.pop("items")
        given |= {} if rest is None else {"items": rest}
    if "divisibleBy" in given:
        given["multipleOf"] = given.pop("divisibleBy")
    for name in given.keys() & {"type", "disallow"}:
        names = _as_list(given[name])
        given[name] = list(KINDS) if "any" in names else names
    # Draft 3 marks a required property in the property's own schema.
    if isinstance(given.get("required"), bool):
        del given["required"]
    if isinstance(properties := given.get("properties"), dict):
        marked = [
            key
            for key, each in properties.items()
            if isinstance(each, dict) and each.get("required") is True
        ]
        if marked and isinstance(given.setdefault("required", []), list):
            given["required"] = given["required"] + marked
    if not _has_form(
        parents := _as_list(given.pop("extends", [])), "a list of schemas"
    ):
        parents = []  # In later drafts, `extends` is often just an annotation.
    if parents and isinstance(given.setdefault("allOf", []), list):
        given["allOf"] = parents + given["allOf"]
    return given


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _has_form(value: Any, form: str) -> bool:
    is_number = type(value) in (int, float)
    match form:
        case "a schema":
            return isinstance(value, dict | bool)
        case "a list of schemas" | "a list of strings":
            each = "a schema" if form.endswith("schemas") else "a string"
            return isinstance(value, list) and all(_has_form(v, each) for v in value)
        case "an object of schemas":
            inner = list(value.values()) if isinstance(value, dict) else None
            return _has_form(inner, "a list of schemas")
        case "a number" | "a number above 0":
            return is_number and (form == "a number" or value > 0)
        case "a count":
            return is_number and value >= 0 and value == int(value)
    types = {"an object": dict, "a list": list, "a string": str, "true or false": bool}
    return isinstance(value, types.get(form, object))


def _path_step(step: str | int) -> str:
    if isinstance(step, str) and step.lstrip("$").isidentifier():
        return f".{step:.100}"
    return f"[{json.dumps(step, ensure_ascii=False):.100}]"
