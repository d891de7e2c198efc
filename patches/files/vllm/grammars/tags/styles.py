# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""How models write a call's arguments as XML, and what parsers take for markup."""

import re
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple


class Way(NamedTuple):
    """One way to write a member, from the end of its key."""

    before: str
    body: int | bool
    """The number of a piece; or True for any text, and False for none."""
    after: str


@dataclass(frozen=True)
class XmlStyle:
    before_key: str
    after_key: str
    """`{kind}` in it stands for the value's JSON type, and `{is_string}` for a flag."""
    end: str
    stops: tuple[str, ...]
    """What would end a value early."""
    before_value: str = ""
    """Whitespace may stand between `after_key` and this."""
    is_coerced: bool = True
    """Whether the parser reads a string as another type, if the schema has that."""
    has_gaps: bool = True
    """Whether the parser skips whitespace between elements."""
    trims: bool = False
    """Whether the parser takes a line end off each end of a value."""

    @property
    def names_types(self) -> bool:
        return "{" in self.after_key

    def opening(self, kind: str) -> str:
        """The text after the key of a value of this JSON type."""
        return self.after_key.format(kind=kind, is_string=str(kind == "string").lower())


def _spaced(*parts: str) -> list[str]:
    """The parts in a row, with or without a space between any two."""
    gaps = product(("", " "), repeat=len(parts) - 1)
    return ["".join(map(str.__add__, parts, (*each, ""))) for each in gaps]


def _deepseek(space: str) -> XmlStyle:
    name = f"｜DSML｜{space}parameter"
    after_key = '" string="{is_string}">'
    return XmlStyle(f'<{name} name="', after_key, f"</{name}>", ("｜DSML｜",))


def _glm(suffix: str) -> XmlStyle:
    key, value, call = (name + suffix for name in ("arg_key", "arg_value", "tool_call"))
    stops = tuple(f"<{slash}{n}>" for n in (key, value, call) for slash in ("", "/"))
    return XmlStyle(f"<{key}>", f"</{key}>", f"</{value}>", stops, f"<{value}>")


_END = _spaced("<", "/", "parameter", ">")
_STYLES = {
    "qwen_xml": XmlStyle(
        "<parameter=",
        ">",
        "</parameter>",
        (*_END, *_spaced("<", "parameter", "="), "<function=", "</function>"),
    ),
    "minimax_xml": XmlStyle(
        '<parameter name="',
        '">',
        "</parameter>",
        (*_END, *_spaced("<", "parameter name", "="), "<invoke name=", "</invoke>"),
    ),
    "glm_xml": _glm(""),
    "deepseek_xml": _deepseek(""),
    "deepseek_v4_1_xml": _deepseek(" "),
    "kimi_k3_xml": XmlStyle(
        '<|open|>argument key="',
        '" type="{kind}"<|sep|>',
        "<|close|>argument<|sep|>",
        ("<|open|>", "<|close|>", "<|sep|>"),
        is_coerced=False,
    ),
}


def xml_style(name: str, is_on_its_own_line: bool) -> XmlStyle:
    """The style that xgrammar calls so. Raises `ValueError` for one that is not known.

    Our own `hunyuan_xml` may be followed by a suffix for its elements' names.
    """
    if found := re.fullmatch(r"hunyuan_xml(:[\w-]{1,64}|)", name):
        style = _glm(found[1])
        stops = (*style.stops, f"<tool_calls{found[1]}>", f"</tool_calls{found[1]}>")
        return replace(style, stops=stops, has_gaps=False)
    if name not in _STYLES:
        raise ValueError(f"the style {name!r:.60} is not supported")
    # MiMo has Qwen's elements, but no line ends around them or their values.
    return replace(_STYLES[name], trims=name == "qwen_xml" and is_on_its_own_line)
