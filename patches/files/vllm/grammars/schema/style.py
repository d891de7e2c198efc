# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The punctuation of JSON, with the whitespace that a request asks for."""

from dataclasses import dataclass
from typing import Any

from ..language.characters import intersection, ranges_of
from ..language.nodes import (
    EMPTY,
    NOTHING,
    Both,
    Chars,
    Node,
    Text,
    both,
    chars,
    lexeme,
    optional,
    repeat,
    rewriter,
    seq,
)
from ..regex_reader import whole_match

OPTIONS = {
    "whitespace_flexible",
    "whitespace_pattern",
    "item_separator",
    "key_separator",
}
"""The options of llguidance's `x-guidance` that this compiler understands."""
ONE_LINE: dict[str, Any] = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}
"""The default style. Given free whitespace, a weak model may write nothing else."""

_SPACES = ranges_of(" \t\n\r")
_FREE_GAP = whole_match(r"[ \t\n\r]{0,20}(?:\n[ \t]{1,128})?")
"""Free whitespace. It is bounded, so that a model which prefers it must go on."""


@dataclass(frozen=True)
class Style:
    gap: Node
    """A regex for what stands on each side of a separator, and inside brackets."""
    comma: Node
    """The lexeme between two members, with its gaps."""
    colon: Node
    """The regex between a key and its value. It becomes the end of the key's lexeme."""

    @classmethod
    def from_options(
        cls, options: dict[str, Any], whitespace: str | None = None
    ) -> "Style":
        """The style of `x-guidance`, or the one with `whitespace` in every gap.

        Raises `ValueError` for a wrong pattern.
        """
        if whitespace is not None:
            gap, options = _whitespace(whitespace), {}
        elif options.get("whitespace_pattern") is not None:
            gap = optional(_whitespace(options["whitespace_pattern"]))
        else:
            is_free = options.get("whitespace_flexible", True)
            gap = _FREE_GAP if is_free else EMPTY
        comma, colon = (
            seq(gap, _read(name, options.get(name, usual)), gap)
            for name, usual in (("item_separator", ","), ("key_separator", ":"))
        )
        return cls(gap, lexeme(comma), colon)

    @classmethod
    def of_any_layout(cls) -> "Style":
        """The style that allows compact, one-line and indented JSON, also mixed."""
        gap = whole_match(r" ?|\n[ \t]{0,128}")
        return cls(gap, lexeme(seq(Text(","), gap)), whole_match(": ?"))

    def brackets(self, pair: str) -> tuple[Node, Node, Node]:
        """The parts of a rule that open and close "[]" or "{}", and the empty pair."""
        left, right = map(Text, pair)
        opening = lexeme(seq(left, self.gap))
        if self.gap is EMPTY:
            return opening, lexeme(right), seq(opening, lexeme(right))
        empty = seq(left, optional(self.gap), right)
        return opening, lexeme(seq(self.gap, right)), lexeme(empty)


def _read(name: str, pattern: object) -> Node:
    try:
        if not isinstance(pattern, str):
            raise ValueError("it must be a string")
        return whole_match(pattern)
    except ValueError as e:
        raise ValueError(f"in {name}: {e}") from None


def _whitespace(pattern: object) -> Node:
    """A regex for those of the pattern's matches that are whitespace in JSON."""

    def only_spaces(node: Node) -> Node | None:
        if isinstance(node, Text):
            return NOTHING if node.text.strip(" \t\n\r") else node
        if isinstance(node, Both):
            return both([repeat(Chars(_SPACES)), node])
        return (
            chars(intersection(node.ranges, _SPACES))
            if isinstance(node, Chars)
            else None
        )

    if (gap := rewriter(only_spaces)(_read("whitespace_pattern", pattern))) is NOTHING:
        raise ValueError("whitespace_pattern must match spaces, tabs or line ends")
    return gap
