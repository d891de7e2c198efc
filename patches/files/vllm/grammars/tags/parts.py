# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A tag's schema, regex or grammar, before and after it is rewritten."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..constraint import Constraint
from .envelope import (
    Free,
    Hole,
    Loop,
    Members,
    Node,
    Other,
    Stops,
    Text,
    choice,
    fixed_start,
    row,
)
from .markers import Markers
from .styles import Way, XmlStyle

BEST_EFFORT = "x-best-effort"
"""A key at the top of a schema. Its value is a schema to use if that is refused."""
_LONGEST_TAIL = 32
_BLANK = choice([Text(b" "), Text(b"\t")])
_GAP = Loop(
    choice([Text(b" "), row(Loop(Text(b"\n"), 1, 2), Loop(_BLANK, 0, 16))]), 0, 1
)
"""The whitespace around a member in XML."""


class Part(NamedTuple):
    constraint: Constraint
    style: XmlStyle | None = None
    spare: str | None = None
    """For a best-effort schema, the one to use if it is refused, as JSON."""

    @property
    def is_best_effort(self) -> bool:
        return self.spare is not None


class Piece(NamedTuple):
    grammar: Any
    """As the caller of `arguments` has compiled it."""
    kind: str
    """What it matches: an "object", other "json", a "regex" or a "grammar"."""


class Case(NamedTuple):
    """The objects of one shape, in XML. The fields are as in `Members`."""

    named: dict[str, list[Way]]
    required: list[str]
    others: list[tuple[int, list[Way]]]
    """Each with the number of the piece for its keys."""
    needs: list[tuple[str, str]]
    least: int
    most: int | None


def hole(piece: Piece, stops: Stops, then: bytes) -> Hole:
    """The hole for a piece, which is always followed by the text `then`."""
    tail = then[: stops.first_end(then)][:_LONGEST_TAIL].decode(errors="ignore")
    # llguidance's lexer would read on into the tail, and never go back.
    is_greedy = piece.kind == "json" and tail[:1] in tuple("0123456789.eE")
    if is_greedy or piece.kind == "grammar":
        tail = ""
    return Hole(piece, stops, tail.encode())


def xml_arguments(
    cases: Sequence[Case],
    pieces: Sequence[Piece],
    style: XmlStyle,
    stops: Stops,
    markers: Markers,
) -> Node:
    """The node for the members of any one of the cases."""
    fixed, gap = markers.fixed, _GAP if style.has_gaps else row()
    before_value = [gap, fixed(style.before_value)] if style.before_value else []

    def value(before: str, body: int | bool, after: str) -> Node:
        end, inside = fixed(after), list[Node]()
        if body is True:
            inside = [Free(stops)]
        elif body is not False:
            inside = [hole(pieces[body], stops, fixed_start(end))]
        if not before_value:
            return row(fixed(before), *inside, end)
        rest = fixed(before.removeprefix(style.after_key))
        return row(fixed(style.after_key), *before_value, rest, *inside, end)

    def values(ways: Sequence[Way]) -> Node:
        return row(choice(value(*way) for way in ways), gap)

    def members(case: Case) -> Node:
        named = {key: row(fixed(key), values(ways)) for key, ways in case.named.items()}
        others = [
            Other(Hole(pieces[number], stops, is_key=True), values(ways))
            for number, ways in case.others
        ]
        rules = case.needs, case.least, case.most
        return Members(fixed(style.before_key), named, case.required, others, *rules)

    return row(gap, choice(map(members, cases)))
