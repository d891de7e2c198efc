# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The layout that a JSON text has shown, and the whitespace that follows from it.

A *gap* is the whitespace between two parts of the text. It may be empty. None stands
for one that the text has not shown, or in which the model has a real choice.
"""

from dataclasses import dataclass
from typing import NamedTuple, Optional

AFTER_GAPS = b'"[]{},:-+.0123456789eEtfn'
"""The bytes that may follow a gap, or go on with a number instead."""
_QUOTE, _BACKSLASH, _COMMA, _COLON, _BRACE, _BRACKET = b'"\\,:{['


class _Container(NamedTuple):
    """An object or an array that is still open."""

    parent: Optional["_Container"] = None
    line: bytes = b"\n"
    """A line end, and the indentation of the line in which it began."""
    after_comma: bytes | None = None
    before_end: bytes | None = None


@dataclass
class Layout:
    """Reads a JSON text piece by piece. A shallow copy goes its own way."""

    is_in_string: bool = False
    _is_in_escape: bool = False
    _last: int = 0
    """The last byte outside of strings and gaps."""
    _gap: bytes = b""
    """The whitespace since `_last`."""
    _line: bytes = b"\n"
    _container: _Container = _Container()
    _level: bytes | None = None
    """What a level adds to the indentation. None in a text of one line."""
    _after_colon: bytes | None = None
    _after_inline_comma: bytes | None = None
    _after_brace: bytes | None = None

    def read(self, text: bytes) -> None:
        """Move past more of the text."""
        for byte in text:
            if self._is_in_escape:
                self._is_in_escape = False
            elif self.is_in_string:
                self._is_in_escape = byte == _BACKSLASH
                self.is_in_string = byte != _QUOTE
            elif byte in b" \t\n\r":
                self._gap += bytes([byte])
            else:
                if byte not in b"]}":
                    self._learn_gap()
                self._pass(byte)

    def rest_of_gap(self, next_bytes: bytes) -> bytes | None:
        """The whitespace that is still to come before one of these bytes, or None."""
        gap = self._whole_gap(next_bytes)
        if gap is None or not gap.startswith(self._gap):
            return None
        return gap[len(self._gap) :]

    def _whole_gap(self, next_bytes: bytes) -> bytes | None:
        container = self._container
        if b"]" in next_bytes or b"}" in next_bytes:
            return container.before_end if len(next_bytes) == 1 else None
        if self._last == _COLON:
            return self._after_colon
        if self._last == _COMMA:
            gaps = container.after_comma, self._after_inline_comma, self._after_colon
            return next((gap for gap in gaps if gap is not None), None)
        if self._last == _BRACKET:  # In an indented text, short lists may be inline.
            return b"" if self._level is None and self._after_brace == b"" else None
        if self._last != _BRACE:
            return None
        if self._level is None:
            return self._after_brace
        assert container.parent
        if _is_inline(self._after_brace) or _is_inline(container.parent.before_end):
            return None
        return self._line + self._level

    def _learn_gap(self) -> None:
        """Note the gap that has just ended before a key or a value."""
        gap, container = self._gap, self._container
        if self._last == _COLON:
            self._after_colon = gap
        elif self._last == _COMMA:
            self._container = container._replace(after_comma=gap)
            if _is_inline(gap):
                self._after_inline_comma = gap
        elif self._last in b"[{":
            if self._last == _BRACE:
                self._after_brace = gap
            if _is_inline(gap):
                self._container = container._replace(before_end=gap)
                return
            line = container.line
            self._container = container._replace(after_comma=gap, before_end=line)
            self._level = gap.removeprefix(line) if gap.startswith(line) else b""
            if self._after_colon is None:
                self._after_colon = b" "

    def _pass(self, byte: int) -> None:
        if not _is_inline(self._gap):
            self._line = self._gap
        self._last, self._gap, self.is_in_string = byte, b"", byte == _QUOTE
        if byte in b"[{":
            self._container = _Container(self._container, self._line)
        elif byte in b"]}":
            self._container = self._container.parent or self._container


def _is_inline(gap: bytes | None) -> bool:
    return gap is not None and b"\n" not in gap
