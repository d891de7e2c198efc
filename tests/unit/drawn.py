"""Random patterns, grammars, schemas and values, over very few characters."""

import itertools
import json
import re

KEYS = ["a", "b", "cd"]
SMALL_OBJECTS = [
    dict(zip(keys, values, strict=True))
    for count in range(len(KEYS) + 1)
    for keys in itertools.combinations(KEYS, count)
    for values in itertools.product([1, None, True], repeat=count)
]
_SCALARS = [
    None,
    True,
    False,
    -2,
    0,
    1,
    2,
    3,
    10,
    1.5,
    -0.25,
    "",
    "a",
    "b",
    "ab",
    "ba\n",
]
_ATOMS = r"""a b A 1 é \x20 \n . \d \D \w \W \s \S [ab] [^a] [^\d\s] [a-z] [A-b\W]
    { \{ a{,} \x61 \u00e9 \N{SPACE} \141 []a] [a-] ^ $ \A \Z \b"""
_COUNTS = ["", "", "", "?", "*", "+", "{2}", "{,2}", "{1,}", "*?", "+?", "{1,2}?"]
_GROUPS = ["(", "(?:", "(?:", "(?i:", "(?s:", "(?a:", "(?m:", "(?=", "(?!"]


def draw_pattern(rng, depth=2):
    def atom():
        if depth and rng.random() < 0.3:
            return f"{rng.choice(_GROUPS)}{draw_pattern(rng, depth - 1)})"
        return rng.choice(_ATOMS.split())

    def item():
        part = atom()
        is_fixed = part in ("^", "$", r"\A", r"\Z", r"\b", "a{,}") or part[:3] in (
            "(?=",
            "(?!",
        )
        return part if is_fixed else part + rng.choice(_COUNTS)

    rows = (
        "".join(item() for _ in range(rng.randint(1, 3)))
        for _ in range(rng.choice([1, 1, 2]))
    )
    return "|".join(rows)


def _draw_rules(rng, leaves):
    """Three rules, as rows of (name or leaf, count)."""
    names = ["x", "y"]

    def row():
        return [
            (
                rng.choice(names if rng.random() < 0.3 else leaves),
                rng.choice("     ?*+2"),
            )
            for _ in range(rng.randint(1, 3))
        ]

    return {
        name: [row() for _ in range(rng.randint(1, 2))] for name in ["start", *names]
    }


def _written(rules, defines, spell, twice):
    def item(part, count):
        return spell(part) + (twice if count == "2" else count.strip())

    return "\n".join(
        name + defines + " | ".join(" ".join(item(*i) for i in row) for row in rows)
        for name, rows in rules.items()
    )


def draw_lark(rng):
    leaves = ['"a"', '"b"', '"ab"', '"ba"', '"aab"', '"A"i', '("a".."b")', "T", "/a+/"]
    leaves += ["/[ab]+/", "/a|ab/", "/a(ba)?/", "/a[ab]*?b/", "/b{1,2}/", "/[a ]+b/"]
    grammar = _written(_draw_rules(rng, leaves), ": ", str, "~1..2")
    return grammar + '\nT: "a" | "ab" | "b"+'


def draw_gbnf(rng):
    """A grammar, and the same in Lark."""
    in_lark = {"[ab]": "/[ab]/", r'"\x61"': '"a"', r"[\u0062]": '"b"'}
    rules = _draw_rules(rng, ['"a"', '"b"', '"ab"', '"ba"', '"aab"', *in_lark])
    gbnf = _written(rules, " ::= ", str, "{1,2}").replace("start", "root")
    return gbnf, _written(rules, ": ", lambda part: in_lark.get(part, part), "~1..2")


def draw_value(rng, depth=2):
    kind = rng.choice("ssoooa" if depth == 2 else "sssssoa" if depth else "s")
    if kind == "o":
        keys = rng.sample(KEYS, rng.randint(0, 3))
        return {key: draw_value(rng, depth - 1) for key in keys}
    if kind == "a":
        return [draw_value(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    return rng.choice(_SCALARS)


def key_orders(value):
    """The value with its keys in each order."""
    if isinstance(value, list):
        yield from map(list, itertools.product(*(list(key_orders(v)) for v in value)))
    elif isinstance(value, dict):
        for keys in itertools.permutations(value):
            for values in key_orders([value[key] for key in keys]):
                yield dict(zip(keys, values, strict=True))
    else:
        yield value


def layouts(value):
    """The value as compact JSON, on one line, and indented in the usual ways."""

    def inline(short_list):
        return json.dumps(json.loads(short_list[0]))

    indented = [json.dumps(value, indent=indent) for indent in (2, 4, "\t")]
    mixed = re.sub(r"\[\n[^][{}]*\]", inline, indented[0])
    compact = json.dumps(value, separators=(",", ":"))
    return [compact, json.dumps(value), *indented, mixed]


def draw_declared(rng, depth=2):
    """A schema as people write them, and a value that has only its declared keys."""
    kind = rng.choice("oooac" if depth == 2 else "ssoac" if depth else "s")
    typed = rng.random() < 0.6
    if kind == "s":
        return {"enum": (values := rng.sample(_SCALARS, 2))}, values[0]
    parts = [draw_declared(rng, depth - 1) for _ in KEYS]
    if kind == "c":
        schemas = [schema for schema, _ in parts]
        return {"anyOf": schemas}, rng.choice(parts)[1]
    if kind == "a":
        schema, item = parts[0]
        schema = {"items": schema} | ({"type": "array"} if typed else {})
        return schema, [item] * rng.randint(0, 3)
    drawn = dict(zip(KEYS, parts, strict=True))
    value = {key: item for key, (_, item) in drawn.items() if rng.random() < 0.7}
    schema = {
        "properties": {key: schema for key, (schema, _) in drawn.items()},
        "required": [key for key in value if rng.random() < 0.5],
    }
    return schema | ({"type": "object"} if typed else {}), value


def draw_negations(rng):
    """A schema for objects that must fail others, often by keys that it does not name.

    `draw_schema` comes upon those only once in hundreds of draws.
    """

    def negated():
        kind = {"type": rng.choice(["integer", "null"])}
        value = rng.choice([False, kind, kind, {"not": kind}, {"not": kind}])
        names = {"enum": rng.sample(KEYS, 2)}
        options = [
            {"additionalProperties": value},
            {"additionalProperties": value, "properties": {rng.choice(KEYS): {}}},
            {"patternProperties": {rng.choice(["^a", "^[ab]", "^[bc]", "d"]): value}},
            {"propertyNames": rng.choice([names, {"not": names}, {"maxLength": 1}])},
            {"const": rng.choice(SMALL_OBJECTS[:12])},
        ]
        return {"not": rng.choice(options)}

    limits = {
        "minProperties": rng.randint(1, 3),
        "maxProperties": rng.randint(1, 3),
        "propertyNames": rng.choice([{"enum": KEYS}, {"pattern": "^[abc]"}]),
        "required": rng.sample(KEYS, 1),
        "additionalProperties": {"type": ["integer", "null", "boolean"]},
    }
    schema = {"type": "object", "allOf": [negated() for _ in range(rng.randint(1, 3))]}
    return schema | {
        name: limit for name, limit in limits.items() if rng.random() < 0.4
    }


def draw_object(rng):
    """A schema that names all of `KEYS`, with counts and dependencies among them."""
    endless = {"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/endless"}}
    values = [{}, {}, {}, {"type": "integer"}, {"$ref": "#/$defs/endless"}]
    limits = {
        "required": rng.sample(KEYS, rng.randint(1, 2)),
        "minProperties": rng.randint(1, 3),
        "maxProperties": rng.randint(0, 3),
        "dependentRequired": {key: rng.sample(KEYS, 1) for key in rng.sample(KEYS, 2)},
        "additionalProperties": False,
        "anyOf": [{"required": [key]} for key in rng.sample(KEYS, 2)],
    }
    return {
        "type": "object",
        "properties": {key: rng.choice(values) for key in rng.sample(KEYS, 3)},
        "$defs": {"endless": endless},
    } | {name: limit for name, limit in limits.items() if rng.random() < 0.4}


def draw_set(rng):
    """A schema for an array with `uniqueItems`, whose items may have few values."""
    items = [
        {},
        {"type": "string"},
        {"type": "string", "maxLength": 1},
        {"type": "string", "pattern": "^[ab]{1,2}$"},
        {"type": "integer"},
        {"type": "number", "minimum": 0, "maximum": 1},
        {"type": "integer", "minimum": 0, "maximum": 10, "multipleOf": 5},
        {"type": ["boolean", "null"]},
        {"type": "object", "additionalProperties": {"type": "number"}},
        {"type": "array"},
    ]
    limits = {
        "minItems": rng.randint(1, 3),
        "maxItems": rng.randint(2, 4),
        "prefixItems": rng.sample(items, rng.randint(1, 2)),
    }
    return {
        "type": "array",
        "uniqueItems": True,
        "items": {"anyOf": rng.sample(items, rng.randint(1, 2))},
    } | {name: limit for name, limit in limits.items() if rng.random() < 0.3}


def with_sets(rng, part):
    """The schema, with `uniqueItems` in some of its subschemas for arrays."""
    if isinstance(part, list):
        return [with_sets(rng, each) for each in part]
    if not isinstance(part, dict):
        return part
    is_set = part.keys() & {"items", "prefixItems", "minItems"} and rng.random() < 0.6
    inner = {name: with_sets(rng, each) for name, each in part.items()}
    return inner | {"uniqueItems": True} if is_set else inner


def draw_schema(rng):
    return _draw_part(rng, 2) | {"$defs": {"d": _draw_part(rng, 1, is_shared=True)}}


def _draw_part(rng, depth, is_shared=False):
    def part():
        return _draw_part(rng, depth - 1, is_shared)

    def inner():
        if rng.random() < 0.15:
            return rng.choice([True, False, {"$ref": "#/$defs/d"}])
        return part()

    def some(make):
        return [make() for _ in range(rng.randint(1, 3))]

    types = ["null", "boolean", "integer", "number", "string", "array", "object"]
    plain = {
        "type": lambda: rng.sample(types, rng.randint(1, 4)),
        "enum": lambda: some(lambda: draw_value(rng, 1)),
        "const": lambda: draw_value(rng, 1),
        "required": lambda: rng.sample(KEYS, rng.randint(1, 2)),
        "dependentRequired": lambda: {rng.choice(KEYS): rng.sample(KEYS, 1)},
        "pattern": lambda: rng.choice(["^a", "b", "^[ab]{2}", r"^\w?\Z", "^(?!a)"]),
    }
    for name in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
        plain[name] = lambda: rng.choice([-2, -0.25, 0, 1, 1.5, 10])
    for name in ("Length", "Items", "Properties"):
        plain[f"min{name}"] = plain[f"max{name}"] = lambda: rng.randint(0, 2)
    nested = {
        "properties": lambda: {key: inner() for key in rng.sample(KEYS, 2)},
        "patternProperties": lambda: {
            p: inner() for p in rng.sample(["^a", "[bc]", "d"], 2)
        },
        "propertyNames": lambda: rng.choice([{"enum": KEYS[:2]}, {"maxLength": 1}]),
        "dependentSchemas": lambda: {rng.choice(KEYS): part()},
        "prefixItems": lambda: some(inner),
        **dict.fromkeys(["additionalProperties", "items", "contains"], inner),
        **dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: some(part)),
        **dict.fromkeys(["not", "if"], part),
    }
    schema = {}
    for _ in range(rng.randint(1, 3)):
        makers = nested if depth and rng.random() < 0.7 else plain
        name = rng.choice(sorted(makers))
        schema[name] = makers[name]()
    if "if" in schema:
        schema |= {
            name: part() for name in rng.sample(["then", "else"], rng.randint(1, 2))
        }
    if "contains" in schema and rng.random() < 0.4:
        schema[rng.choice(["minContains", "maxContains"])] = rng.randint(0, 2)
    if not is_shared and rng.random() < 0.1:
        schema["$ref"] = "#/$defs/d"
    return schema
