# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Rewrites a schema for arguments in XML, so that what the parser returns is valid.

A string stands in XML as it is, and any other value as JSON. The parser tells the two
apart by `ArgumentTypes`, so a string is not offered if it would get another type.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from ..language.characters import intersection, ranges_of
from ..language.dead_ends import unless_empty
from ..language.nodes import (
    NOTHING,
    Chars,
    Node,
    Repeat,
    Rules,
    Text,
    alt,
    both,
    descendants,
    lexeme,
)
from ..places import Places
from ..regex_reader import whole_match
from ..schema import scalars, strings
from ..schema.algebra import Algebra
from ..schema.document import NoValue
from ..schema.grammar import SchemaReader
from ..schema.keys import Keys, is_strict
from ..schema.lists import TooManyStates
from ..schema.repeats import is_open
from ..schema.shapes import Goal, Shape
from .argument_types import ANY, ArgumentTypes
from .parts import Case
from .styles import Way, XmlStyle

_KEY = r"""[^\x00-\x20<>"'&=]+"""
"""The keys that the model may make up."""
_MARKUP_IN_A_KEY = re.compile(r"""^$|^\s|\s$|[<>"&]""")
_NUMBER = r"\s*[-+]?(?:\d[\d_]*\.?|\.\d)[\d_]*(?:[eE][-+]?\d[\d_]*)?\s*"
_JSON = (
    rf"{_NUMBER}|\s*(?:true|false|null"
    r'|\[\s*(?:[-\d\[{"tfn][\s\S]*)?\]|\{\s*(?:"[\s\S]*)?\}|"(?:[^"\\]|\\[\s\S])*")\s*'
)
"""Any JSON, and some texts that only begin and end like a list or an object."""
_READ_AS = {
    "null": "(?i:null)",
    "boolean": r"\s*(?i:true|false|0|1)\s*",
    "integer": _NUMBER,
    "number": _NUMBER,
    "array": _JSON,
    "object": _JSON,
}
"""For each type, the strings that a parser may turn into another value."""
_WHOLE_TYPES = {
    "null": [Shape("null", (None,))],
    "boolean": [Shape("boolean", (True, False))],
    "integer": [Shape("number"), Shape("number", is_integer=True)],
    "number": [Shape("number")],
}
"""For a type, each shape that has all of its values."""
_LONGEST_WITHIN_A_LINE = 64
_EOL = ranges_of("\n")
_ON_ONE_END = whole_match(r"\n[\s\S]*|[\s\S]*\n")

AddPiece = Callable[[Rules, Places | None, str], int]
"""Takes a piece's rules, places and kind, and gives its number."""


def read_arguments(schema: SchemaReader, style: XmlStyle, add: AddPiece) -> list[Case]:
    """The cases of the schema's objects. Raises `ValueError` with the JSON path."""
    root, writer = schema.document.root, _Writer(schema, style, add)
    shapes = [s for s in writer.algebra.shapes_of((root,)) if s.kind == "object"]
    for is_closed in (is_strict, lambda _: False):
        try:
            cases = [case for s in shapes if (case := writer.case(s, is_closed(s)))]
        except TooManyStates:
            raise root.refusal("", "it has too many key patterns. Use fewer") from None
        if cases:
            return cases
    raise root.refusal(
        "",
        "no arguments can be written for it in XML. It must be an object, and each "
        "required key must have a value that the parser can tell from a string",
    )


class _Writer:
    def __init__(self, schema: SchemaReader, style: XmlStyle, add: AddPiece) -> None:
        self.algebra = Algebra()
        self._schema, self._style, self._add = schema, style, add
        self._root = schema.document.root
        self._types = ArgumentTypes(self._root.contents)
        self._known: dict[tuple[Goal, frozenset[str]], list[Way]] = {}

    def case(self, shape: Shape, is_closed: bool) -> Case | None:
        """None if the shape has no object that can be written."""
        if shape.witnesses:
            return None
        if shape.needs and shape.most is not None:
            raise self._root.refusal(
                "maxProperties", "in XML it cannot be enforced beside dependencies"
            )
        keys = Keys(shape, is_closed, self.algebra)
        goals = {key: shape.value_goal(key) for key in keys.named if keys.allows(key)}
        others = []
        for kind, goal in keys.unnamed():
            if kind.values is not None:
                goals |= dict.fromkeys(kind.values, goal)
            elif ways := self._ways(goal, None):
                others += [(piece, ways) for piece in self._key_piece(kind)]
        named = {key: w for key, goal in goals.items() if (w := self._ways(goal, key))}
        while lost := {a for a, b in shape.needs if a in named and b not in named}:
            named = {key: ways for key, ways in named.items() if key not in lost}
        for key in filter(_MARKUP_IN_A_KEY.search, named):
            raise self._root.refusal("properties", f"{key!r:.60} is no key in XML")
        required = [key for key in keys.named if key in shape.required]
        fewest = max(len(required), shape.least)
        if (
            not named.keys() >= set(required)
            or (fewest > len(named) and not others)
            or (shape.most is not None and shape.most < fewest)
        ):
            return None
        return Case(named, required, others, [*shape.needs], shape.least, shape.most)

    def _key_piece(self, kind: Shape) -> list[int]:
        """The number of the piece for these keys, unless there are none."""
        keys = unless_empty(both([strings.contents(kind), whole_match(_KEY)]))
        if keys is NOTHING:
            return []
        if not (is_open(kind) or strings.is_endless(kind)):
            raise self._root.refusal(
                "", "in XML, a pattern for keys must allow any length. List the keys"
            )
        return [self._add({"start": lexeme(keys)}, None, "regex")]

    def _ways(self, goal: Goal, key: str | None) -> list[Way]:
        types = frozenset(self._types.of_key(key))
        if (goal, types) not in self._known:
            self._known[goal, types] = list(self._new_ways(goal, types))
        return self._known[goal, types]

    def _new_ways(self, goal: Goal, types: frozenset[str]) -> Iterator[Way]:
        style, shapes = self._style, self.algebra.shapes_of(goal)
        self._schema.check_for_a_value(goal, shapes)
        texts = [shape for shape in shapes if shape.kind == "string"]
        if shapes and not texts and ANY in types and style.is_coerced:
            raise (*goal, self._root)[0].refusal(
                "", "the parser would take it for a string. Name its type beside it"
            )
        if style.is_coerced and "string" not in types:
            texts = []
        bare = [shape._replace(included=()) for shape in shapes]
        misread = "|".join(
            pattern
            for name, pattern in _READ_AS.items()
            if name in types and style.is_coerced
            if not any(whole in bare for whole in _WHOLE_TYPES.get(name, ()))
        )
        if texts and Shape("string") in bare and not misread:
            yield Way(style.opening("string"), True, style.end)
            if not style.names_types:
                return  # The other values are such texts too.
        else:
            yield from self._strings(texts, misread)
        kinds = defaultdict(list)
        for kind in dict.fromkeys(s.kind for s in shapes if s.kind != "string"):
            is_told = kind in types or (kind == "number" and "integer" in types)
            if is_told or style.names_types:
                kinds[style.opening(kind)].append(kind)
        for opening, each in kinds.items():
            if not style.names_types and "number" not in types:
                each = ["integer" if kind == "number" else kind for kind in each]
            yield from self._json(opening, (*goal, self._root.derive({"type": each})))

    def _strings(self, shapes: list[Shape], misread: str) -> Iterator[Way]:
        style, opening = self._style, self._style.opening("string")
        for value in dict.fromkeys(v for s in shapes for v in s.values or ()):
            is_lost = bool(misread) and bool(re.fullmatch(misread, value))
            if not (is_lost or any(stop in value for stop in style.stops)):
                yield from self._fixed(opening, value)
        regex = alt(strings.contents(s) for s in shapes if s.values is None)
        if misread:
            regex = unless_empty(both([regex], [whole_match(misread)]))
        if style.trims and regex is not NOTHING:
            yield Way(opening + "\n", self._regex(regex), "\n" + style.end)
            regex = _within_a_line(regex)
        if regex is not NOTHING:
            yield Way(opening, self._regex(regex), style.end)

    def _json(self, opening: str, goal: Goal) -> Iterator[Way]:
        shapes = self.algebra.shapes_of(goal)
        if all(shape.values is not None for shape in shapes):
            for value in (v for shape in shapes for v in shape.values or ()):
                texts = scalars.spellings(value)
                if isinstance(value, bool) and not self._style.names_types:
                    texts.append(str(value))  # Some chat templates write it as Python.
                for text in texts:
                    yield from self._fixed(opening, text)
            return
        try:
            number = self._add(*self._schema.read(goal), "json")
        except NoValue:
            return
        for gap in ("", "\n") if self._style.trims else ("",):
            yield Way(opening + gap, number, gap + self._style.end)

    def _fixed(self, opening: str, text: str) -> Iterator[Way]:
        if self._style.trims:
            yield Way(opening, False, f"\n{text}\n{self._style.end}")
        if not self._style.trims or text == text.strip("\n"):
            yield Way(opening, False, text + self._style.end)

    def _regex(self, regex: Node) -> int:
        return self._add({"start": lexeme(regex)}, None, "regex")


def _within_a_line(regex: Node) -> Node:
    """The matches that need no line ends around them, since the parser trims none.

    It is `NOTHING` where llguidance would take long to tell. The line ends then come.
    """
    inside = list(descendants(regex))
    if not any(
        "\n" in node.text if isinstance(node, Text) else intersection(node.ranges, _EOL)
        for node in inside
        if isinstance(node, Text | Chars)
    ):
        return regex
    counts = (max(n.least, n.most or 0) for n in inside if isinstance(n, Repeat))
    if max(counts, default=0) > _LONGEST_WITHIN_A_LINE:
        return NOTHING
    return unless_empty(both([regex], [_ON_ONE_END]))
