# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Finds the values of a tag's schemas in a finished text, to validate them."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import cache, lru_cache

import regex

from ..constraint import Constraint
from . import envelope
from .argument_types import ArgumentTypes
from .envelope import Free, Hole, Node, State, Stops, Text, Thread
from .markers import Markers
from .parts import Part
from .reader import read_tag
from .slots import Site
from .styles import XmlStyle

_BLANKS = re.compile(r"[ \t\n\r]*")
_REGEX_SECONDS = 0.01
_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
}


class _Fit(IntEnum):
    NONE, CUT_OFF, WHOLE = range(3)


def find_fault(
    tag: Constraint, names: dict[str, int], text: str, check: Callable[[str, str], str]
) -> str:
    """What is wrong with a value in the text, if it has no reading without a fault.

    `check` says that for a schema and a value, both as JSON. The result is empty for a
    sound text, and for one that cannot be read as the tag or its beginning.
    """
    faults = []

    @cache
    def is_valid(part: Part, value: str) -> bool:
        if not part.is_best_effort and (fault := check(part.constraint.text, value)):
            faults.append(fault)
            return False
        return True

    try:
        start = read_tag(tag, _AsText(names), _node_for, is_loose=True).start
        fit = _best_fit(start, text, is_valid)
        is_worse = faults and fit < _best_fit(start, text, lambda part, value: True)
        return faults[-1] if is_worse else ""
    except (ValueError, RecursionError):
        return ""


class _AsText(Markers):
    def token(self, name_or_id: object) -> Node:
        return Text(self.name(name_or_id).encode())


def _node_for(part: Part, site: Site) -> Node:
    kind = part.constraint.kind
    if kind == "json_schema" or (kind == "regex" and site.then):
        return Hole(part, site.stops, site.then)
    return Free(Stops())


def _best_fit(start: Node, text: str, is_valid: Callable[[Part, str], bool]) -> _Fit:
    """How the text fits the tag, in a reading that has only valid values."""
    arrivals: defaultdict[int, list[Thread]] = defaultdict(list)
    arrivals[0].append((start, None, None))
    after_byte = lru_cache(1024)(envelope.after_byte)
    state: State = frozenset()
    for at in range(len(text) + 1):
        tried: set[Thread] = set()
        while True:
            if at in arrivals:
                state |= envelope.settled(arrivals.pop(at))
            if not (holes := {t for t in state if t and type(t[0]) is Hole} - tried):
                break
            tried |= holes
            for place, _, rest in filter(None, holes):
                assert isinstance(place, Hole)
                for end, value in _values(place, text, at):
                    if value is None or is_valid(place.piece, value):
                        arrivals[end].append(rest)
        for byte in text[at : at + 1].encode(errors="replace"):
            state = after_byte(state, byte)
    if None in state:
        return _Fit.WHOLE
    return _Fit.CUT_OFF if state else _Fit.NONE


def _values(place: Hole, text: str, start: int) -> Iterator[tuple[int, str | None]]:
    """Each index at which the hole may end, with its value as JSON if it has one."""
    part: Part = place.piece
    if part.constraint.kind == "regex":
        then = re.escape(place.tail.decode(errors="ignore"))
        for found in re.compile(f"(?={then})").finditer(text, start):
            if _may_match(part.constraint.text, text, start, found.start()):
                yield found.start(), None
        return
    if part.style:
        types = ArgumentTypes(json.loads(part.constraint.text))
        end, values = _arguments(part.style, types, text, start)
    else:
        start = _after_blanks(text, start)
        try:
            _, end = json.JSONDecoder(strict=False).raw_decode(text, start)
        except ValueError:
            return
        values = [text[start:end]]
    for at in range(end, _after_blanks(text, end) + 1):
        yield from ((at, value) for value in values)


def _after_blanks(text: str, start: int) -> int:
    found = _BLANKS.match(text, start)
    return found.end() if found else start


def _may_match(pattern: str, text: str, start: int, end: int) -> bool:
    """False only if that part of the text is sure not to match."""
    try:
        compiled = regex.compile(pattern, regex.DOTALL)
        return bool(compiled.fullmatch(text[start:end], timeout=_REGEX_SECONDS))
    except (regex.error, TimeoutError):
        return True


def _arguments(
    style: XmlStyle, types: ArgumentTypes, text: str, at: int
) -> tuple[int, list[str]]:
    """Where the members end, and their object with and without outer line ends."""
    after_key = re.sub(r"\\{\w+\\}", r"(?P<told>\\w+)", re.escape(style.after_key))
    gap = rf"\s*{re.escape(style.before_value)}" if style.before_value else ""
    member = re.compile(
        rf"\s*{re.escape(style.before_key)}(?P<key>.*?){after_key}{gap}"
        rf"(?P<value>.*?){re.escape(style.end)}",
        re.DOTALL,
    )
    whole, trimmed = [], []
    while found := member.match(text, at):
        at, key, raw = found.end(), found["key"], found["value"]
        kinds = types.of_key(key)
        if style.names_types:
            kinds = {"string"} if found["told"] in ("true", "string") else set()
        short = raw.removeprefix("\n").removesuffix("\n")
        whole.append(f"{json.dumps(key)}: {_as_json(raw, kinds)}")
        trimmed.append(f"{json.dumps(key)}: {_as_json(short, kinds)}")
    readings = [trimmed] if style.trims else [trimmed, whole]
    return at, [f"{{{', '.join(members)}}}" for members in readings]


def _as_json(raw: str, types: set[str]) -> str:
    """The value that a parser makes of this text, for an argument of these types."""
    try:
        value = json.loads(raw)
    except ValueError:
        return json.dumps(raw)
    if isinstance(value, float) and not value.is_integer():
        types = types - {"integer"}
    is_text = "string" in types and not types & _TYPES.get(type(value), set())
    return json.dumps(raw) if is_text else raw
