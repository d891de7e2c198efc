# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Writes a JSON Schema as rules, one for each goal that some value in it has."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from ..constraint import Constraint
from ..language.dead_ends import Alphabet, without_dead_ends
from ..language.nodes import NOTHING, Node, Opaque, Ref, Rules, alt
from ..places import Places
from ..regex_reader import whole_match
from . import scalars
from .algebra import Algebra, simplified
from .arrays import write_array
from .document import Document, NoValue, Refusal
from .lists import Lists, TooManyStates
from .objects import write_objects
from .repeats import Note, find_places, may_miscount_keys
from .shapes import Goal, Shape
from .style import ONE_LINE, OPTIONS, Style

# What a `%json` of each kind looks like to its neighbours in a grammar: how it begins.
# A number has no closing character, so all of its digits count.
_OUTLINES = {
    "null": "n",
    "boolean": "[tf]",
    "number": r"-?\d+",
    "string": '"',
    "array": r"\[",
    "object": r"\{",
}
_ANY_LAYOUT = Style.of_any_layout()
_FLEXIBLE: dict[str, Any] = {"item_separator": ",", "key_separator": ":"}
_JSON_SEPARATORS = re.compile(r",(?:[ \t\n][?*+]?)*:(?:[ \t\n][?*+]?)*")
"""Matches the patterns of a comma and a colon with which a matcher can ban repeats.

A space before a comma would demand one, even where no new element is left.
"""


def is_for_llguidance(schema: Any) -> bool:
    """Whether `x-guidance` has an option that only llguidance knows, like `lenient`."""
    options = schema.get("x-guidance", {}) if isinstance(schema, dict) else {}
    return not isinstance(options, dict) or not options.keys() <= OPTIONS


class SchemaReader:
    """Reads the schema of one constraint. Raises `ValueError` with the JSON path.

    `is_lossless` is for a schema that may never have been enforced, and so be careless.
    A part whose keywords contradict each other is then refused, where otherwise an
    optional key for it is just never written. It is also as for a `Document`.
    """

    def __init__(
        self,
        schema: dict[str, Any],
        constraint: Constraint,
        alphabet: Alphabet,
        is_lossless: bool = False,
    ) -> None:
        usual = _FLEXIBLE if constraint.is_standard else ONE_LINE
        options = usual | schema.get("x-guidance", {})
        whitespace = constraint.whitespace_pattern
        if constraint.is_standard and whitespace is None and "x-guidance" not in schema:
            self._style = _ANY_LAYOUT
        else:
            self._style = Style.from_options(options, whitespace)
        separators = f"{options['item_separator']}{options['key_separator']}"
        has_separators = bool(_JSON_SEPARATORS.fullmatch(separators))
        self._is_json = whitespace is not None or has_separators
        is_strict = constraint.is_standard and constraint.declared_keys_only
        self._declared_keys_only = constraint.declared_keys_only and not is_strict
        self._alphabet, self._is_lossless = alphabet, is_lossless
        self.document = Document(schema, is_strict, is_lossless)

    def read(self, goal: Goal = ()) -> tuple[Rules, Places | None]:
        """The rules for the JSON texts, and where a matcher must ban repeats.

        They are those of the whole schema, unless a `goal` is given.
        """
        new_writer = partial(
            Writer,
            self.document,
            prefix="json",
            style=self._style,
            declared_keys_only=self._declared_keys_only,
            bans_repeats=self._is_json,
            check=self.check_for_a_value,
        )
        rules: Rules = {}
        writer = new_writer(rules, counts_loose_keys=self._is_json)
        whole = writer.write_document(goal)
        if may_miscount_keys(writer.notes):
            writer = new_writer(rules := {})
            whole = writer.write_document(goal)
        rules["start"] = whole
        if not self._is_json:
            return rules, None
        spells_all = self._alphabet.has_all_from(" ")
        return rules, find_places(
            whole, writer.notes, rules, writer.algebra, spells_all
        )

    def check_for_a_value(self, goal: Goal, shapes: list[Shape]) -> None:
        """If lossless, refuse a schema that has no shapes, and does not mean that."""
        if self._is_lossless and not shapes and len(goal := simplified(goal)) == 1:
            is_meant = goal[0].contents is False or "not" in goal[0].keywords
            if not (is_meant or goal[0].is_derived):
                raise goal[0].refusal("", "its keywords contradict each other")


def embedded_schema(schema: Any, name: str, rules: Rules, is_strict: bool) -> Opaque:
    """The part of a rule for a grammar's `%json`, with free whitespace.

    The rules that it uses are added to `rules`, with names that begin with `name`.
    Where its value and other text could both go on, the longer lexeme wins.
    `is_strict` is as for a `Document`.
    """
    if not isinstance(schema, dict | bool):
        raise ValueError("it must be an object")
    contents: Any = schema if isinstance(schema, dict) else {"allOf": [schema]}
    style = Style.from_options(contents.get("x-guidance", {}))
    document = Document(contents, is_strict)
    writer = Writer(document, rules, name, style, False)
    part = writer.write_document()
    kinds = {shape.kind for shape in writer.algebra.shapes_of((document.root,))}
    return Opaque(part, whole_match("|".join(_OUTLINES[k] for k in sorted(kinds))))


class Writer:
    """Adds the rules for one document to `rules`. Its methods may raise `Refusal`."""

    def __init__(
        self,
        document: Document,
        rules: Rules,
        prefix: str,
        style: Style,
        declared_keys_only: bool,
        bans_repeats: bool = False,
        counts_loose_keys: bool = False,
        check: Callable[[Goal, list[Shape]], None] = lambda goal, shapes: None,
    ) -> None:
        self.algebra, self._check = Algebra(), check
        self.lists = Lists(rules, prefix, style)
        self.declared_keys_only = declared_keys_only
        self.bans_repeats, self.counts_loose_keys = bans_repeats, counts_loose_keys
        self.notes: dict[Node, list[Note]] = {}
        """How the objects and arrays were written, by the part of a value."""
        self._root, self._rules = document.root, rules
        self._values: dict[tuple[Goal, bool], Node] = {}
        self._waiting: list[tuple[Ref, Goal, bool]] = []

    def write_document(self, whole_goal: Goal = ()) -> Node:
        """The part of a rule for the goal, or else the schema. Raises `NoValue`."""
        goal = whole_goal or (self._root,)
        try:
            whole = self.lists.new_rule(value := self.value(goal))
            for rule, goal, is_compared in self._waiting:
                part = self.write(self.algebra.shapes_of(goal), is_compared)
                self._rules[rule.name] = part
                self.notes[rule] = self.notes.get(part, [])
            self.notes[whole] = self.notes.get(value, [])
        except RecursionError:
            raise (*goal, self._root)[0].refusal(
                "",
                "its references go in a circle, or hundreds deep, for one and the same "
                "value. Shorten them",
            ) from None
        except TooManyStates:
            raise (*goal, self._root)[0].refusal(
                "",
                "its counts, dependencies or key patterns combine into too many cases. "
                "Remove some, or put dependent keys next to each other",
            ) from None
        self._rules |= without_dead_ends(self._rules)
        if self._rules[whole.name] is NOTHING:
            raise NoValue(*self._why_empty().args)
        return whole

    def value(self, goal: Goal, is_compared: bool = False) -> Node:
        """The part of a rule for a value that satisfies the goal.

        Where that may be an array or an object, it is a reference to a rule that
        `write_document` fills in later. That is how a schema can be recursive.
        """
        key = (goal := simplified(goal), is_compared)
        if key not in self._values:
            self._check(goal, found := self.algebra.shapes_of(goal))
            if any(shape.kind in ("array", "object") for shape in found):
                self._values[key] = rule = self.lists.new_rule()
                self._waiting.append((rule, *key))
            else:
                self._values[key] = self.write(found, is_compared)
        return self._values[key]

    def write(self, shapes: list[Shape], is_compared: bool = False) -> Node:
        """The part of a rule for a value of any of the shapes."""
        shapes = [s for s in shapes if s.most is None or s.most >= s.least]
        others = [s for s in shapes if s.kind not in ("array", "object")]
        notes = [write_array(s, self) for s in shapes if s.kind == "array"]
        notes += write_objects([s for s in shapes if s.kind == "object"], self)
        spelling = scalars.comparable_spelling() if is_compared else None
        notes = [note for note in notes if note.part is not NOTHING]
        part = alt([scalars.write(others, spelling), *(note.part for note in notes)])
        if notes:
            self.notes[part] = notes
        return part

    def _why_empty(self) -> Refusal:
        """The error that names the innermost required value which nothing satisfies."""
        path: list[Goal] = [simplified((self._root,))]
        for goal in path:
            inner = [
                simplified(part)
                for shape in self.algebra.shapes_of(goal)[:1]
                for part in [
                    *map(shape.value_goal, shape.required),
                    *(
                        [shape.item_goal(0)]
                        if shape.kind == "array" and shape.least
                        else []
                    ),
                ]
            ]
            path += [g for g in inner if g not in path and self._is_empty(g)][:1]
        places = [s for goal in path for s in goal[:1] if isinstance(s.contents, dict)]
        return (self._root, *places)[-1].refusal(
            "",
            "no value can be generated for it. Look for keywords that contradict each "
            "other, a required key that is not allowed, or a recursion without end",
        )

    def _is_empty(self, goal: Goal) -> bool:
        node = self._values.get((goal, False))
        return (self._rules[node.name] if isinstance(node, Ref) else node) is NOTHING
