# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Reads a structural tag, in either of xgrammar's forms, into an envelope."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..constraint import Constraint
from .ambiguity import check_ambiguity
from .envelope import Free, Loop, Node, Stops, choice, fixed_start, row
from .markers import Markers
from .parts import BEST_EFFORT, Part
from .slots import Site, Slot
from .styles import xml_style

_COUNTS = {"optional": (0, 1), "star": (0, None), "plus": (1, None)}
_KINDS = ("regex", "json_schema", "grammar", "choice")
_NOTES = ("description", "title", "examples", "default", "$comment")


class Tag(NamedTuple):
    start: Node
    slots: list[Slot]
    parts: list[Part]


def read_tag(
    tag: Constraint,
    markers: Markers,
    fill: Callable[[Part, Site], Node],
    is_loose: bool = False,
) -> Tag:
    """The tag's envelope, in which `fill` gives a part's node once it is needed.

    Raises `ValueError` for a tag that is wrong or cannot be enforced. With `is_loose`,
    it allows more instead: any text for a format, and any number for a repeat.
    """
    reader = _Reader(tag, markers, fill, is_loose)
    try:
        start = reader.read(format_of(json.loads(tag.text)), _Around())
        if not is_loose:
            check_ambiguity(start)
    except (LookupError, TypeError, AttributeError, OverflowError) as e:
        raise ValueError(f"it is no structural tag: {type(e).__name__} {e}") from None
    except RecursionError:
        raise ValueError("it is nested hundreds of levels deep. Flatten it") from None
    return Tag(start, reader.slots, list(reader.numbers))


def format_of(tag: dict[str, Any]) -> Any:
    """The tag's `format`. For the older form, it is the one that means the same."""
    if "structures" not in tag:
        return tag["format"]
    tags = [
        each | {"content": {"type": "json_schema", "json_schema": each["schema"]}}
        for each in tag["structures"]
    ]
    return {"type": "triggered_tags", "triggers": tag["triggers"], "tags": tags}


class _Around(NamedTuple):
    """What a format has to know of its place."""

    ends: tuple[str, ...] = ()
    """Those of the nearest `tag`. Free text stops at them, but not a dispatch's."""
    then: bytes = b""
    is_on_its_own_line: bool = False


class _Reader:
    def __init__(
        self,
        tag: Constraint,
        markers: Markers,
        fill: Callable[[Part, Site], Node],
        is_loose: bool,
    ) -> None:
        self._tag, self._markers, self._fill = tag, markers, fill
        self._is_loose = is_loose
        self.slots: list[Slot] = []
        self.numbers: dict[Part, int] = {}

    def read(self, given: dict[str, Any], around: _Around) -> Node:
        try:
            return self._read(given, around)
        except ValueError:
            if self._is_loose:
                return Free(Stops(around.ends))
            raise

    def _read(self, given: dict[str, Any], around: _Around) -> Node:
        match kind := given.get("type", "tag" if "begin" in given else None):
            case "const_string":
                return self._markers.fixed(given["value"])
            case "token":
                return self._markers.token(given["token"])
            case "any_text" | "any_tokens":
                if {given.get("max_tokens"), given.get("max_chars")} != {None}:
                    raise ValueError(f"{kind} has a limit on its length")
                return Free(Stops([*self._excluded(given), *around.ends]))
            case "sequence":
                items: list[Node] = []
                for each in reversed(given["elements"]):
                    items.append(self.read(each, around))
                    around = around._replace(then=fixed_start(items[-1], around.then))
                return row(*reversed(items))
            case "or":
                return _any_of([self.read(each, around) for each in given["elements"]])
            case "optional" | "star" | "plus" | "repeat":
                least, most = _COUNTS.get(kind) or _count(given)
                if self._is_loose and most != 1:
                    least, most = min(least, 1), None
                inner = around if most == 1 else around._replace(then=b"")
                return Loop(self.read(given["content"], inner), least, most)
            case "tag":
                return self._tags([given], around.then)
            case "tags_with_separator":
                tags = self._tags(given["tags"])
                more = Loop(row(self._markers.fixed(given["separator"]), tags))
                some = tags if given.get("stop_after_first") else row(tags, more)
                return some if given.get("at_least_one") else Loop(some, 0, 1)
            case "triggered_tags" | "token_triggered_tags":
                return self._triggered(given, around)
            case "dispatch" | "token_dispatch":
                return self._dispatch(given, around)
            case "json_schema" | "qwen_xml_parameter":
                return self._schema(given, around)
            case "regex":
                return self._language("regex", given["pattern"], around)
            case "grammar":
                return self._language("grammar", given["grammar"], around)
            case "constraint":
                return self._slot(Part(self._constraint(given)), (), around)
        raise ValueError(f"the format {kind!r:.60} is not supported")

    def _tags(self, tags: list[dict[str, Any]], then: bytes = b"") -> Node:
        """Any one of the tags. What they all begin with is there once, for speed."""
        begins = [self._text(tag["begin"]) for tag in tags]
        size = self._markers.size_of_common_start(begins) if len(tags) > 1 else 0
        fixed, rests = self._markers.fixed, []
        for begin, tag in zip(begins, tags, strict=True):
            given = tag["end"] if isinstance(tag["end"], list) else [tag["end"]]
            ends = tuple(map(self._text, given))
            end = _any_of([fixed(text) for text in ends])
            around = _Around(ends, fixed_start(end, then), begin.endswith("\n"))
            rests.append(
                row(fixed(begin[size:]), self.read(tag["content"], around), end)
            )
        return row(fixed(begins[0][:size]), choice(rests)) if size else _any_of(rests)

    def _triggered(self, given: dict[str, Any], around: _Around) -> Node:
        triggers = self._names(given.get("trigger_tokens", ()))
        triggers += _strings(given.get("triggers", []))
        for begin in (self._text(tag["begin"]) for tag in given["tags"]):
            if not all(triggers) or not begin.startswith(triggers):
                raise ValueError(f"the tag {begin!r:.60} begins with no trigger")
        tags = self._tags(given["tags"])
        free = Free(Stops([*triggers, *self._excluded(given), *around.ends]))
        if given.get("stop_after_first"):
            return tags if given.get("at_least_one") else row(free, Loop(tags, 0, 1))
        if given.get("at_least_one"):
            return Loop(row(tags, free), 1)
        return row(free, Loop(row(tags, free)))

    def _dispatch(self, given: dict[str, Any], around: _Around) -> Node:
        read = self._names if given["type"] == "token_dispatch" else _strings
        triggers = read([pattern for pattern, _ in given["rules"]])
        inner = around._replace(then=b"")
        rules = _any_of(
            [
                row(self._markers.fixed(trigger), self.read(content, inner))
                for trigger, (_, content) in zip(triggers, given["rules"], strict=True)
            ]
        )
        free = Free(Stops([*triggers, *self._excluded(given)]))
        is_looping = given.get("loop", True)
        return row(free, Loop(row(rules, free)) if is_looping else Loop(rules, 0, 1))

    def _schema(self, given: dict[str, Any], around: _Around) -> Node:
        name = given.get(
            "style", "json" if given["type"] == "json_schema" else "qwen_xml"
        )
        style = None if name == "json" else xml_style(name, around.is_on_its_own_line)
        schema = {} if given["json_schema"] is True else given["json_schema"]
        if not isinstance(schema, dict):
            raise ValueError("a schema must be an object, or true")
        excluded, spare = self._excluded(given), schema.pop(BEST_EFFORT, None)
        text = json.dumps(schema)
        if spare is not None:
            spare = json.dumps(spare if isinstance(spare, dict) else {})
        if not self._is_loose:
            if given.get("any_order"):
                raise ValueError("any_order is not supported")
            if not all("<" in text for text in excluded):
                raise ValueError("a schema's excludes must be markup, such as </a>")
            try:
                _check_excluded(schema, excluded if "<" in text else ())
            except ValueError:
                if spare is None:
                    raise
                text = "{}"
        whitespace = given.get("whitespace_pattern", self._tag.whitespace_pattern)
        if (most := given.get("max_whitespace_cnt")) is not None:
            whitespace = rf"[ \t\n\r]{{0,{int(most)}}}"
        constraint = Constraint(
            "llguidance", "json_schema", text, True, whitespace, True
        )
        return self._slot(Part(constraint, style, spare), excluded, around)

    def _language(self, kind: Any, text: str, around: _Around) -> Node:
        (text,) = _strings([text])
        constraint = Constraint("llguidance", kind, text, is_standard=True)
        found = self._markers.find(text.replace("\\", ""))
        if found and not self._is_loose:
            raise ValueError(f"a {kind} spells the token {found[0]:.100}")
        return self._slot(Part(constraint), (), around)

    def _constraint(self, given: dict[str, Any]) -> Constraint:
        """Our own format, which has the fields of a `Constraint`."""
        (text,), whitespace = _strings([given["text"]]), given["whitespace_pattern"]
        if given["kind"] not in _KINDS or not isinstance(whitespace, str | None):
            raise ValueError("it has a constraint that is not known")
        is_closed = bool(given["declared_keys_only"])
        found = Constraint("llguidance", given["kind"], text, is_closed, whitespace)
        if not given["is_standard"]:
            return found
        if self._tag.whitespace_pattern is not None:
            found = replace(found, whitespace_pattern=self._tag.whitespace_pattern)
        is_closed |= self._tag.declared_keys_only
        return replace(found, declared_keys_only=is_closed, is_standard=True)

    def _slot(self, part: Part, excluded: tuple[str, ...], around: _Around) -> Node:
        number, fill = self.numbers.setdefault(part, len(self.numbers)), self._fill
        site = Site(
            number,
            Stops([*excluded, *(part.style.stops if part.style else ())]),
            around.then,
        )
        self.slots.append(Slot(lambda: fill(part, site), part, site))
        return self.slots[-1]

    def _excluded(self, given: dict[str, Any]) -> tuple[str, ...]:
        names = self._names(given.get("exclude_tokens", ()))
        return _strings(given.get("excludes", [])) + names

    def _names(self, tokens: Sequence[object]) -> tuple[str, ...]:
        return tuple(map(self._markers.name, tokens))

    def _text(self, end: Any) -> str:
        """The text of a tag's `begin` or `end`."""
        return end if isinstance(end, str) else self._names([end["token"]])[0]


def _strings(given: Any) -> tuple[str, ...]:
    if not (isinstance(given, list) and all(isinstance(each, str) for each in given)):
        raise ValueError(f"{given!r:.60} must be a list of strings")
    "".join(given).encode()  # Half of a surrogate pair is no text.
    return tuple(given)


def _check_excluded(schema: dict[str, Any], excluded: tuple[str, ...]) -> None:
    """Raises `ValueError` if the schema may demand such a text: a dead end."""
    for text in _texts_in(schema) if excluded else ():
        for each in filter(text.replace("\\", "").__contains__, excluded):
            raise ValueError(f"a schema spells {each:.100}, which is excluded")


def _texts_in(given: Any) -> Iterator[str]:
    """The keys and strings within a schema, but for its notes."""
    if isinstance(given, str):
        yield given
    elif isinstance(given, dict):
        for key, value in given.items():
            yield key
            if key not in _NOTES or isinstance(value, dict):  # It may be a property.
                yield from _texts_in(value)
    elif isinstance(given, list):
        for each in given:
            yield from _texts_in(each)


def _count(given: dict[str, Any]) -> tuple[int, int | None]:
    least, most = int(given["min"]), int(given["max"])
    if least < 0 or (most != -1 and most < least):
        raise ValueError(f"it cannot repeat from {least} to {most} times")
    return least, None if most == -1 else most


def _any_of(items: list[Node]) -> Node:
    if not items:
        raise ValueError("it has an empty list of choices")
    return choice(items)
