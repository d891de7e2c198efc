# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A vocabulary's tokens, sorted by what they could do to the elements of a JSON text.

An *element* is an object's key or an array's item. Each list may have tokens too many,
but never too few.
"""

import re
from collections import defaultdict
from typing import NamedTuple

_LITERALS = (b"true", b"false", b"null")
_PARTS = {word[i:j] for word in _LITERALS for j in range(6) for i in range(j)} - {b""}
_OUTSIDE = re.compile(
    rb'(?:%s)?(?:[-+.\dE\s,:\[\]{}]|(?<=[\d.])e|true|false|null)*(?:".*|%s)?'
    % (b"|".join(sorted(_PARTS)), b"t|tr|tru|f|fa|fal|fals|n|nu|nul"),
    re.DOTALL,
)
"""The tokens that may come where no string is open."""


class Crossing(NamedTuple):
    """The tokens that reach past the end of a value or a key."""

    to_a_comma: list[int]
    to_a_bracket: list[int]
    """They close an object or an array."""
    to_a_string: list[int]
    """They have a comma, and a whole string after it."""
    further: list[int]
    """They have a part of an element after a comma, or a whole value before one."""


_CROSSINGS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (rb",", rb"[\]}]", rb',.*".*"', rb',\s*(?:".|[^\s"])|[:\[].*,')
]
"""What finds the tokens of each of `Crossing`'s lists."""


class JsonTokens:
    """The ids of one vocabulary, in the groups that could make a repeat."""

    def __init__(self, texts: list[bytes]) -> None:
        self.texts = texts
        self._last_ids = {text: i for i, text in enumerate(texts)}
        self._twins: defaultdict[bytes, list[int]] = defaultdict(list)
        for i, text in enumerate(texts):
            if text and self._last_ids[text] != i:
                self._twins[text].append(i)
        self._longest = max(map(len, texts))
        outside = {i: t for i, t in enumerate(texts) if t and _OUTSIDE.fullmatch(t)}
        self.outside = [i for i, text in outside.items() if not text.isdigit()]
        """The tokens that may come where no string is open, but for plain digits."""
        quoting = {i: text for i, text in enumerate(texts) if b'"' in text}
        self.from_outside = _crossing(outside)
        self.from_a_string = _crossing(
            {i: text.partition(b'"')[2] for i, text in quoting.items()}
        )
        endings = defaultdict(list)
        for i, text in quoting.items():
            for start in {text, text.lstrip()}:
                for quote in re.finditer(b'"', start):
                    endings[start[: quote.end()]].append(i)
        self.endings = dict(endings)
        """For a text that ends with a quote, the tokens that begin with it, perhaps
        after whitespace."""

    def beginnings(self, text: bytes) -> list[int]:
        """The tokens that the text begins with."""
        found = []
        for size in range(1, min(len(text), self._longest) + 1):
            if (token_id := self._last_ids.get(start := text[:size])) is not None:
                found += [token_id, *self._twins.get(start, ())]
        return found


def _crossing(texts: dict[int, bytes]) -> Crossing:
    return Crossing(
        *([i for i, t in texts.items() if each.search(t)] for each in _CROSSINGS)
    )
