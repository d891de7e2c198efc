# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Measures a JSON text as it arrives, in a fraction of the time of parsing it."""

import codecs
import json

import numpy as np

COMMAS_PER_VALUE = 16
"""This many commas count as one value. So a number in a list counts for little: it
costs little, and prompts hold many.
"""


class JsonSize:
    """The depth and the number of values of the JSON text that has come so far.

    A text that does not start as an object or a list measures 0, as an upload does.
    """

    def __init__(self) -> None:
        self.depth = 0
        """How deeply its objects and lists nest."""
        self._level = 0
        self._num_commas = 0
        self._num_whole_values = 0
        self._head = b""
        self._decoder: codecs.IncrementalDecoder | None = None
        self._is_json: bool | None = None
        self._in_escape = False
        self._in_string = False

    @property
    def num_values(self) -> int:
        """Its objects, lists, keys and strings, plus a share for each comma."""
        return self._num_whole_values + self._num_commas // COMMAS_PER_VALUE

    def add(self, chunk: bytes) -> None:
        """Measure the next bytes, which may end anywhere."""
        if self._is_json is False:
            return
        text = self._as_utf8(chunk)
        if self._is_json is None and (text := text.lstrip()):
            self._is_json = text.startswith((b"{", b"["))
        if not (self._is_json and text):
            return
        text = self._whole_escapes(text)
        if b'"' in text:
            self._count(self._outside_strings(text))
        elif not self._in_string:
            self._count(np.frombuffer(text, np.uint8))

    def _as_utf8(self, chunk: bytes) -> bytes:
        """The chunk as UTF-8.

        `json.loads` also reads UTF-16 and UTF-32, known by the first four bytes.
        """
        if len(self._head) < 4:
            chunk = self._head + chunk
            self._head = chunk[:4]
            if len(chunk) < 4:
                return b""
            if (encoding := json.detect_encoding(self._head)) != "utf-8":
                self._decoder = codecs.getincrementaldecoder(encoding)("replace")
        return self._decoder.decode(chunk).encode() if self._decoder else chunk

    def _whole_escapes(self, text: bytes) -> bytes:
        """The text without the escapes at its ends, which may span two chunks."""
        text = text[1:] if self._in_escape else text
        stripped = text.rstrip(b"\\")
        self._in_escape = (len(text) - len(stripped)) % 2 == 1
        return stripped

    def _outside_strings(self, text: bytes) -> np.ndarray:
        """The text's bytes, with zeros in place of strings. Also counts the strings."""
        chars = np.frombuffer(text, np.uint8)
        quotes = np.flatnonzero(chars == ord('"'))
        if b"\\" in text:
            is_escaped = chars[quotes - 1] == ord("\\")
            if (chars[quotes[is_escaped] - 2] == ord("\\")).any():
                return self._outside_strings(text.replace(b"\\\\", b"__"))
            quotes = quotes[~is_escaped]
        # The quotes cut the text into stretches, of which every other is a string.
        lengths = np.diff(quotes, prepend=0, append=len(chars))
        is_outside = np.ones(len(lengths), bool)
        is_outside[0 if self._in_string else 1 :: 2] = False
        self._num_whole_values += int(np.count_nonzero(is_outside[:-1]))
        self._in_string = not is_outside[-1]
        return np.multiply(chars, np.repeat(is_outside, lengths))

    def _count(self, chars: np.ndarray) -> None:
        self._num_commas += int(np.count_nonzero(chars == ord(",")))
        opens = (chars == ord("{")) | (chars == ord("["))
        brackets = np.flatnonzero(opens | (chars == ord("}")) | (chars == ord("]")))
        if len(brackets):
            levels = self._level + np.cumsum(2 * opens[brackets] - 1)
            self._num_whole_values += int(np.count_nonzero(opens))
            self._level = int(levels[-1])
            self.depth = max(self.depth, int(levels.max()))
