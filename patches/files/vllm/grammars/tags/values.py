# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Finds the values of a tag's schemas in a finished text, to validate them."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from ..constraint import Constraint
from . import envelope
from .argument_types import ArgumentTypes
from .envelope import Hole, State, Text, Thread
from .markers import Markers
from .parts import Part
from .reader import read_tag
from .styles import XmlStyle


def find_fault(
    tag: Constraint, names: dict[str, int], text: str, check: Callable[[str, str], str]
) -> str:
    """What is wrong with a value in the text, if it has no reading without a fault.

    `check` says that for a schema and a value, both as JSON. The result is empty for a
    sound text, and for one that is cut off.
    """
    start = read_tag(
        tag, _AsText(names), lambda part, site: Hole(part, site.stops), True
    )
    arrivals: defaultdict[int, list[Thread]] = defaultdict(list)
    arrivals[0].append((start.start, None, None))
    state: State = frozenset()
    faults = []
    for at in range(len(text) + 1):
        state |= envelope.settled(arrivals.pop(at, ()))
        tried: set[Thread] = set()
        while holes := {t for t in state if t and isinstance(t[0], Hole)} - tried:
            tried |= holes
            for place, _, rest in filter(None, holes):
                assert isinstance(place, Hole)
                part: Part = place.piece
                for end, value in _values(part, text, at):
                    if (
                        fault := ""
                        if part.is_best_effort
                        else check(part.constraint.text, value)
                    ):
                        faults.append(fault)
                    else:
                        arrivals[end].append(rest)
            state |= envelope.settled(arrivals.pop(at, ()))
        for byte in text[at : at + 1].encode(errors="replace"):
            state = envelope.after_byte(state, byte)
    return "" if None in state or not faults else faults[-1]


class _AsText(Markers):
    def token(self, name_or_id: object) -> Any:
        return _Name(super().token(name_or_id).name)


class _Name(Text):
    @property
    def name(self) -> bytes:
        return self.data


def _values(part: Part, text: str, start: int) -> list[tuple[int, str]]:
    """Each place at which the part's value may end, with that value as JSON."""
    if part.style:
        types = ArgumentTypes(json.loads(part.constraint.text))
        return _arguments(part.style, types, text, start)
    try:
        _, end = json.JSONDecoder(strict=False).raw_decode(text, start)
    except ValueError:
        return []
    return [(end, text[start:end])]


def _arguments(
    style: XmlStyle, types: ArgumentTypes, text: str, at: int
) -> list[tuple[int, str]]:
    after_key = re.sub(r"\\{\w+\\}", r"(?P<told>\\w+)", re.escape(style.after_key))
    gap = rf"\s*{re.escape(style.before_value)}" if style.before_value else ""
    member = re.compile(
        rf"\s*{re.escape(style.before_key)}(?P<key>.*?){after_key}{gap}"
        rf"(?P<value>.*?){re.escape(style.end)}",
        re.DOTALL,
    )
    members = []
    while found := member.match(text, at):
        at, key, raw = found.end(), found["key"], found["value"]
        if style.trims:
            raw = raw.removeprefix("\n").removesuffix("\n")
        is_told_text = found.groupdict().get("told") in ("true", "string")
        is_text = is_told_text if style.names_types else types.of_key(key) == {"string"}
        members.append(f"{json.dumps(key)}: {_as_json(raw, is_text)}")
    blanks = len(text) - at - len(text[at:].lstrip())
    return [(at + size, f"{{{', '.join(members)}}}") for size in range(blanks + 1)]


def _as_json(raw: str, is_text: bool) -> str:
    try:
        json.loads(raw)
    except ValueError:
        is_text = True
    return json.dumps(raw) if is_text else raw
