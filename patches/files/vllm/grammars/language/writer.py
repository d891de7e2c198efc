# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Writes rules as a grammar in llguidance's dialect of Lark."""

from json.encoder import encode_basestring

from ..memos import memo
from .characters import Ranges
from .nodes import (
    QUANTIFIERS,
    Alt,
    Both,
    Chars,
    Guarded,
    Lexeme,
    Native,
    Node,
    Provided,
    Ref,
    Repeat,
    Rules,
    Seq,
    Text,
)

_COUNTS = {counts: sign for sign, counts in QUANTIFIERS.items()}
_LONGEST_INLINE = 80
"""A longer part gets a name. That bounds the nesting, and keeps shared parts shared."""


def write_grammar(rules: Rules) -> str:
    """The text of `start` and the rules that it uses. None of them may be `NOTHING`."""
    return _Writer(rules).write()


def followed_by(grammar: str, text: str, is_one_lexeme: bool) -> str:
    """A grammar from `write_grammar`, with this text after its own.

    If it is a single lexeme it stays one, so that the lexer may read the text early.
    """
    name = "FIRST" if is_one_lexeme else "first"
    inner = f"\n{grammar}".replace("\nstart:", f"\n{name}:")
    whole = f"{name} {_literal(text)}"
    start = f"start: WHOLE\nWHOLE: {whole}" if is_one_lexeme else f"start: {whole}"
    return start + inner


def _literal(text: str) -> str:
    return encode_basestring(text).replace("\x7f", r"\u007f")


class _Writer:
    """Writes few brackets, as parsing the text is a good part of llguidance's work."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._lines: list[str] = []
        self._waiting = ["start"]
        self._rule_names = {"start": "start"}
        self._part_names: dict[tuple[str, bool], str] = {}
        self._written: dict[bool, dict[Node, str]] = {True: {}, False: {}}

    def write(self) -> str:
        while self._waiting:
            name = self._waiting.pop()
            body, head = self._rules[name], self._rule_names[name]
            options = body.items if isinstance(body, Alt) and body.items else (body,)
            if any(isinstance(option, Guarded) for option in options):
                head += "::_"
            written = [self._spell(option, False) for option in options]
            self._lines.append(f"{head}: {' | '.join(written)}")
        return "\n".join(self._lines)

    def _part(self, node: Node, in_lexeme: bool) -> str:
        """The node's text, or a name for it if that is long."""
        if (written := self._written[in_lexeme].get(node)) is None:
            written = self._spell(node, in_lexeme)
            if len(written) > _LONGEST_INLINE:
                written = self._name(written, in_lexeme)
            self._written[in_lexeme][node] = written
        return written

    def _name(self, body: str, in_lexeme: bool) -> str:
        """The name of a terminal or rule with this body, which is added if new."""
        key = (body, in_lexeme)
        if key not in self._part_names:
            name = f"{'T' if in_lexeme else 'p'}{len(self._part_names)}"
            self._part_names[key] = name
            self._lines.append(f"{name}: {body}")
        return self._part_names[key]

    def _spell(self, node: Node, in_lexeme: bool) -> str:
        if type(node) is Seq:  # The most common by far, and `match` is slow.
            return " ".join([self._part(i, in_lexeme) for i in node.items]) or '""'
        match node:
            case Lexeme(Text(text)) | Text(text):
                return _literal(text)
            case Lexeme(item):
                return self._name(self._part(item, True), True)
            case Repeat(item, least, most):
                inner = self._part(item, in_lexeme)
                count = _COUNTS.get((least, most)) or f"{{{least},{most or ''}}}"
                return (
                    f"({inner}){count}"
                    if type(item) in (Seq, Repeat)
                    else inner + count
                )
            case Ref(name, argument):
                if name not in self._rule_names:
                    self._rule_names[name] = f"r{len(self._rule_names)}"
                    self._waiting.append(name)
                return self._rule_names[name] + (f"::{argument}" if argument else "")
            case Alt(items) if items:
                return f"({' | '.join([self._part(i, in_lexeme) for i in items])})"
            case Chars(ranges):
                return _class(ranges)
            case Both(items, without):
                parts = [self._part(item, True) for item in items]
                parts += [f"~({self._part(item, True)})" for item in without]
                return f"({' & '.join(parts)})"
            case Guarded(item, condition):
                return f"{self._spell(item, False)} %if {condition}"
            case Provided(item):
                return self._spell(item, False)
            case Native(source):
                return source
        raise AssertionError(f"{node} has no spelling")


@memo
def _class(ranges: Ranges) -> str:
    spans = (rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in ranges)
    return f"/[{''.join(spans)}]/"
