# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Follows a JSON text, and remembers the elements that must not come twice.

An *element* is an object's key or an array's item. The text must be one that a schema's
grammar allows, which spells each string in only one way. Nothing here is ever changed,
so going back is just taking an earlier position.
"""

from bisect import bisect_left
from typing import NamedTuple, Optional

from vllm.grammars.places import Label, Place, padded

_OUTSIDE, _IN_STRING, _IN_ESCAPE = range(3)
_QUOTE, _BACKSLASH, _COMMA = b'"\\,'
_DELIMITERS = frozenset(b'"[]{},: \t\n\r')
_BYTES = [bytes([byte]) for byte in range(256)]
_KINDS = {
    byte: kind
    for kind, first_bytes in {
        "null": b"n",
        "boolean": b"tf",
        "number": b"-0123456789",
        "string": b'"',
        "array": b"[",
        "object": b"{",
    }.items()
    for byte in first_bytes
}
"""A value's kind, by its first byte."""
_ZERO = padded(b"0")


class Container(NamedTuple):
    """An object or an array that is still open."""

    parent: Optional["Container"]
    place: Place
    is_object: bool
    label: Label
    """The last key, or the index of the item."""
    is_due: bool
    """Whether an element is under way, or comes next."""
    seen: tuple[bytes, ...]
    """The compared elements so far, sorted, and each in its standard spelling."""
    contents: tuple[bytes, ...] | None
    """All its keys and values so far, if it is in an item that will be compared."""

    def has_any_left(self, elements: tuple[bytes, ...], start: bytes) -> bool:
        """Whether one of the sorted elements begins with `start`, and is not seen."""
        fitting, seen = (
            beginning_with(start, elements),
            beginning_with(start, self.seen),
        )
        return len(fitting) > len(seen) or not set(fitting).issubset(seen)

    def compares(self, first_byte: int) -> bool:
        """Whether the key or value that comes next, with this byte, is compared."""
        return self.is_due and _KINDS[first_byte] in self.place.compared

    def with_text(self, text: bytes) -> Optional["Container"]:
        """The container after this whole key or value, or None if that is a repeat."""
        parent, place, is_object, label, is_due, seen, contents = self
        if contents is not None:
            contents = (*contents, _as_parsed(text))
        elif not is_due:
            return self
        if text and text not in place.single_keys and self.compares(text[0]):
            for element in _spellings(text):
                at = bisect_left(seen, element)
                if seen[at : at + 1] == (element,):
                    return None
                seen = (*seen[:at], element, *seen[at:])
        label = text if is_object and is_due else label
        return Container(parent, place, is_object, label, False, seen, contents)

    def with_comma(self) -> "Container":
        parent, place, is_object, label, _, seen, contents = self
        label = label + 1 if isinstance(label, int) else None
        return Container(parent, place, is_object, label, True, seen, contents)

    def opened(self, bracket: int) -> "Container":
        """The container that this bracket begins inside this one."""
        is_object = (kind := _KINDS[bracket]) == "object"
        place, label = self.place.inside(self.label, kind), None if is_object else 0
        is_kept = self.contents is not None or self.compares(bracket)
        return Container(
            self, place, is_object, label, True, (), () if is_kept else None
        )

    def closed(self) -> Optional["Container"]:
        """The parent after this one's end, or None if this one is a repeat."""
        assert self.parent
        if self.parent.parent is None:
            return _DONE
        if (parts := self.contents) is None:
            return self.parent.with_text(b"")
        if not self.is_object:
            return self.parent.with_text(b"[%s]" % b",".join(parts))
        members = sorted(dict(zip(parts[::2], parts[1::2], strict=True)).items())
        return self.parent.with_text(b"{%s}" % b",".join(map(b":".join, members)))


class Position(NamedTuple):
    """How far a JSON text has got."""

    container: Container
    text: bytes = b""
    """The key or scalar under way. Empty for a string whose text does not matter."""
    mode: int = _OUTSIDE

    @classmethod
    def first(cls, root: Place) -> "Position":
        """The position before the text."""
        return cls(Container(None, root, False, None, False, (), None))

    @property
    def is_in_string(self) -> bool:
        return self.mode != _OUTSIDE

    @property
    def could_repeat(self) -> bool:
        """Whether the element that is due could yet turn out as an earlier scalar."""
        container, text, mode = self
        if not (container.is_due and container.seen) or (mode and not text):
            return False
        return not text or bool(beginning_with(text, container.seen))

    @property
    def could_be_stuck(self) -> bool:
        """Whether the element that is due might have no way to end but as a repeat."""
        container, text, _ = self
        supply = container.place.supply
        if supply.is_open or not self.could_repeat:
            return False
        if text in (b"", b'"') and len(container.seen) < supply.size:
            return False
        return not container.has_any_left(supply.offered, text)

    @property
    def is_surely_stuck(self) -> bool:
        """Whether the place's list shows that an element which could be stuck is."""
        listed = self.container.place.supply.listed
        return listed is not None and not self.container.has_any_left(listed, self.text)

    def after(self, data: bytes) -> Optional["Position"]:
        """The position after more text, or None if that completes a repeat.

        It is this very position if nothing in the text matters.
        """
        container: Container | None
        container, text, mode = self
        if mode == _IN_STRING and _QUOTE not in data and _BACKSLASH not in data:
            return Position(container, text + data, mode) if text else self
        for byte in data:
            if container.parent is None and (byte not in b"[{" or container is _DONE):
                return _AT_THE_END
            if mode != _OUTSIDE:
                text = text and text + _BYTES[byte]
                if mode == _IN_ESCAPE or byte == _BACKSLASH:
                    mode = _IN_STRING if mode == _IN_ESCAPE else _IN_ESCAPE
                elif byte == _QUOTE:
                    container, text, mode = container.with_text(text), b"", _OUTSIDE
            elif byte not in _DELIMITERS:
                text += _BYTES[byte]
            elif text and (container := container.with_text(text)) is None:
                return None
            elif byte == _QUOTE:
                is_key = container.is_object and container.is_due
                is_kept = is_key or container.contents is not None
                text = b'"' if is_kept or container.compares(byte) else b""
                mode = _IN_STRING
            else:
                container, text = _after_punctuation(container, byte), b""
            if container is None:
                return None
        if container is self.container and (text, mode) == self[1:]:
            return self
        return Position(container, text, mode)


_DONE = Container(None, Place((), {}), False, None, False, (), None)
_AT_THE_END = Position(_DONE)
"""Past the whole value, or in one that is a scalar. A tag's text may follow."""


def beginning_with(start: bytes, elements: tuple[bytes, ...]) -> tuple[bytes, ...]:
    """Those of the sorted elements that begin with `start`."""
    first = bisect_left(elements, start)
    return elements[first : bisect_left(elements, start + b"\xff", first)]


def _after_punctuation(container: Container, byte: int) -> Container | None:
    if byte == _COMMA:
        return container.with_comma()
    if byte in b"[{":
        return container.opened(byte)
    return container.closed() if byte in b"]}" else container


def _spellings(element: bytes) -> tuple[bytes, ...]:
    """The element's standard spellings. Each of its others is the beginning of one.

    So a number gets a point and trailing zeros, and zero gets both signs.
    """
    if _KINDS[element[0]] != "number" or b"e" in element.lower():
        return (element,)
    number = padded(element)
    return (_ZERO, b"-" + _ZERO) if number.lstrip(b"-") == _ZERO else (number,)


def _as_parsed(value: bytes) -> bytes:
    """The value in one spelling for all that a parser reads as equal."""
    if _KINDS[value[0]] != "number" or (
        value.lstrip(b"-").isdigit() and value != b"-0"
    ):
        return value
    number = float(value)
    return str(int(number) if number.is_integer() else number).encode()
