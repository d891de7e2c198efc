# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Reads a grammar with the `lark` library's own loader.

The language is that of `Lark(grammar, lexer="dynamic_complete")`. Lark's default lexer
differs only where a terminal could also match the text that follows it, as in `/.+/
"</note>"`. In a standard field, a terminal is any text that its regex matches in full.
"""

import re
from collections.abc import Mapping
from typing import Any

from lark import Tree
from lark.exceptions import LarkError
from lark.grammar import Symbol
from lark.lexer import Pattern
from lark.load_grammar import (
    GrammarBuilder,
    PrepareLiterals,
    TerminalTreeToPattern,
    nr_deepcopy_tree,
)

from . import regex_reader
from .language.automata import as_re_match_reads, first_chars
from .language.characters import Ranges, intersection
from .language.greed import for_a_greedy_lexer
from .language.look_ahead import as_a_terminal, looks_only_ahead
from .language.neighbours import Neighbours, members, regex_of
from .language.nodes import (
    NOTHING,
    QUANTIFIERS,
    Native,
    Node,
    Opaque,
    Ref,
    Rules,
    alt,
    descendants,
    is_nullable,
    optional,
    repeat,
    seq,
    text,
)
from .lark_extensions import PlainLark
from .lark_ignore import Ignored
from .regex_assertions import assertions_in, repeats_look_ahead
from .regex_classes import Dialect
from .schema.grammar import embedded_schema

_LIBRARIES = ("common", "unicode", "lark", "python")
"""The grammars that come with `lark`."""
# The usual way to write a quoted string, as in common.ESCAPED_STRING.
_UP_TO_A_QUOTE = re.compile(re.escape(r".*?(?<!\\)(\\\\)*?") + "(['\"])$")
_MOST_TEMPLATE_USES = 10_000


def read_lark(grammar: PlainLark) -> Rules:
    """The rules of the language that Lark's Earley parser reads from `start`.

    Raises `ValueError` with the line, or with the name of the rule or terminal.
    """
    try:
        return _Reader(grammar).read()
    except LarkError as e:
        raise ValueError(str(e).replace(" in <?>", "")) from None


class _Builder(GrammarBuilder):
    def do_import(
        self, dotted_path: tuple[str, ...], base_path: str | None, *rest: Any
    ) -> None:
        """Imports only Lark's own grammars, so that no request can read a file."""
        if (name := ".".join(dotted_path)) not in _LIBRARIES:
            raise ValueError(
                f"%import {name:.100} is not one of Lark's own grammars "
                f"({', '.join(_LIBRARIES)}). Paste its rules in"
            )
        super().do_import(dotted_path, None, *rest)

    def validate(self) -> None:
        """Does nothing. Names are checked where used, so unused rules do no harm."""


class _Reader:
    def __init__(self, grammar: PlainLark) -> None:
        builder = _Builder()
        builder.load_grammar(grammar.text)
        loaded = builder.build()
        self._grammar = grammar
        self._definitions = {str(n): (p, tree) for n, p, tree, _ in loaded.rule_defs}
        self._terminals = {str(name): tree for name, (tree, _) in loaded.term_defs}
        self._regexes: dict[tuple[object, bool], Node] = {}
        self._names: dict[object, str] = {}
        self._waiting: list[tuple[str, str, tuple[Node, ...], bool]] = []
        self._templates: dict[Node, str] = {}
        self._arguments: dict[object, Node] = {}
        self._json_rules: Rules = {}
        self._looking_on: dict[Node, tuple[str, Ranges]] = {}
        """For a terminal that looks past its end: its name, and what may not follow."""
        self._rules_of: dict[Node, tuple[str, Node]] = {}
        """For each use of such a terminal: its rule, and the terminal."""
        self._rule = "%ignore"
        self._ignored = Ignored([self._terminal(n, False) for n in loaded.ignore])
        self._has_ignore = bool(loaded.ignore)

    def read(self) -> Rules:
        if "start" not in self._definitions:
            raise ValueError('there is no rule "start". Name the first rule so')
        first = self._use("start", (), not self._has_ignore)
        rules = {"start": seq(first, self._ignored.at_the_end())}
        for name, rule, arguments, is_alone in self._waiting:
            self._rule = rule
            parameters, tree = self._definitions[rule]
            given = dict(zip(parameters, arguments, strict=True))
            rules[name] = self._part(tree, given, is_alone)
        self._check_look_ahead(rules)
        return for_a_greedy_lexer(rules, self._ignored.spacings) | self._json_rules

    def _part(self, tree: Any, given: Mapping[str, Node], is_alone: bool) -> Node:
        """The part of a rule for a piece of Lark's tree.

        `given` has a template's arguments. `is_alone` says that the part would be the
        whole output, the only place where `^` and `\\b` can be enforced.
        """
        if isinstance(tree, Symbol):
            return given.get(tree.name) or self._symbol(str(tree.name), is_alone)
        inner = tree.children
        match tree.data:
            case "expansions":
                return self._ignored.any_of(
                    [self._part(c, given, is_alone) for c in inner]
                )
            case "expansion":
                is_alone &= len(inner) == 1
                return seq(*(self._part(child, given, is_alone) for child in inner))
            case "alias" | "value":
                return self._part(inner[0], given, is_alone)
            case "maybe":
                return optional(self._part(inner[0], given, is_alone))
            case "expr":
                least, most = QUANTIFIERS.get(inner[1]) or (
                    int(inner[2]),
                    int(inner[-1]),
                )
                if least < 0 or (most is not None and most < least):
                    raise self._error(f"the count ~{least}..{most} is no range")
                return repeat(self._part(inner[0], given, False), least, most)
            case "template_usage":
                name = inner[0].name
                name = self._templates.get(given[name], name) if name in given else name
                arguments = tuple(self._argument(child, given) for child in inner[1:])
                return self._use(name, arguments, False)
        return self._place(self._regex(tree, tree, is_alone))

    def _place(self, terminal: Node) -> Node:
        """The part of a rule for one use of the terminal."""
        place = self._ignored.before(terminal)
        if terminal in self._looking_on:
            for part in descendants(place, into_lexemes=False):
                self._rules_of[part] = (self._rule, terminal)
        return place

    def _check_look_ahead(self, rules: Rules) -> None:
        """Raises `ValueError` if text after a terminal could decide its look-ahead."""
        if not self._rules_of:
            return
        neighbours = Neighbours(rules)
        places = neighbours.places
        for place, followers in zip(places, neighbours.followers, strict=True):
            if place in self._rules_of:
                self._rule, terminal = self._rules_of[place]
                name, deciding = self._looking_on[terminal]
                after = alt(regex_of(places[i]) for i in members(followers))
                if found := intersection(first_chars(after), deciding):
                    raise self._error(f"in {name:.100}: {_looks_on(found)}")

    def _argument(self, tree: Any, given: Mapping[str, Node]) -> Node:
        """A template's argument as a node. Equal ones share it, so recursion ends."""
        first = tree.children[0] if tree.data == "value" else tree
        if isinstance(first, Symbol) and first.name in given:
            return given[first.name]
        key = (tree, *given.values())
        if key not in self._arguments:
            name = getattr(first, "name", "")
            if self._definitions.get(name, ((), None))[0]:
                self._arguments[key] = template = Opaque(NOTHING, NOTHING)
                self._templates[template] = name
            else:
                self._arguments[key] = self._part(tree, given, False)
        return self._arguments[key]

    def _symbol(self, name: str, is_alone: bool) -> Node:
        if name in self._terminals:
            return self._place(self._terminal(name, is_alone))
        if name in self._grammar.tokens:
            part = Opaque(Native(self._grammar.tokens[name]), NOTHING)
        elif name in self._grammar.schemas:
            try:
                schema = self._grammar.schemas[name]
                is_strict = self._grammar.dialect == "xgrammar"
                part = embedded_schema(schema, name, self._json_rules, is_strict)
            except ValueError as e:
                raise self._error(f"its %json: {e}") from None
        else:
            return self._use(name, (), is_alone)
        return seq(self._ignored.before_anything(), part)

    def _use(self, name: str, arguments: tuple[Node, ...], is_alone: bool) -> Ref:
        """A reference to the rule with these arguments, which `read` reads later."""
        parameters, tree = self._definitions.get(name, ((), None))
        if tree is None:
            raise self._error(f"{name:.100} is not defined")
        if len(parameters) != len(arguments):
            raise self._error(f"{name:.100} takes {len(parameters)} arguments")
        key = (name, arguments, is_alone)
        if key not in self._names:
            if arguments and len(self._arguments) > _MOST_TEMPLATE_USES:
                raise self._error(f"the template {name:.100} expands without end")
            self._names[key] = f"rule {len(self._names)}"
            self._waiting.append((self._names[key], name, arguments, is_alone))
        return Ref(self._names[key])

    def _terminal(self, name: str, is_alone: bool) -> Node:
        if (tree := self._terminals[name]) is None:
            raise self._error(f"{name:.100} is only declared. Define its text")
        return self._regex(name, tree, is_alone)

    def _regex(self, key: "str | Tree[Any]", tree: Any, is_alone: bool) -> Node:
        if (key, is_alone) not in self._regexes:
            to_pattern: Any = PrepareLiterals() * TerminalTreeToPattern()
            name = key if isinstance(key, str) else "..".join(tree.children)
            try:
                pattern = to_pattern.transform(nr_deepcopy_tree(tree))
                ends_early = self._rule == "%ignore" or not self._grammar.is_standard
                regex, deciding = _terminal_regex(
                    pattern, is_alone, self._grammar.dialect, ends_early
                )
                if deciding and (
                    self._rule == "%ignore" or is_nullable(regex) or regex is NOTHING
                ):
                    raise ValueError(_looks_on(deciding))
            except (ValueError, LarkError) as e:
                cause = getattr(e, "orig_exc", e)
                raise self._error(f"in {name:.100}: {cause}") from None
            self._regexes[key, is_alone] = regex
            if deciding:
                self._looking_on[regex] = (name, deciding)
        return self._regexes[key, is_alone]

    def _error(self, cause: str) -> ValueError:
        start = re.compile(rf"[ \t?!]*{re.escape(self._rule)}\b")
        lines = enumerate(self._grammar.text.split("\n"), 1)
        line = next((f"at line {n}, " for n, each in lines if start.match(each)), "")
        return ValueError(f"{line}in {self._rule:.100}: {cause}")


def _terminal_regex(
    pattern: Pattern, is_alone: bool, dialect: Dialect, ends_early: bool
) -> tuple[Node, Ranges]:
    """A regex for the texts that Lark takes as this terminal.

    It comes with the characters that could decide a look-ahead if they followed.
    `ends_early` says that the terminal ends where `re.match` would end it.
    """
    if pattern.type == "str" and not pattern.flags:
        # Joins the halves of a character that was escaped as in JSON.
        return text(
            pattern.value.encode("utf-16", "surrogatepass").decode("utf-16")
        ), ()
    source = pattern.to_regexp()
    source = _UP_TO_A_QUOTE.sub(r"(?:[^\1\\\\\\n]|\\\\.)*\1", source)
    regex = regex_reader.read(source, dialect)
    if not assertions_in(regex):
        # Lark refuses a terminal that can be empty, so its way of matching is no guide.
        ends_early = ends_early and not is_nullable(regex)
        return as_re_match_reads(regex) if ends_early else regex, ()
    # Intersections keep a regex smaller than the automaton does, but need all the text.
    can_intersect = is_alone and not any(map(repeats_look_ahead, descendants(regex)))
    if looks_only_ahead(regex) and not can_intersect:
        found, deciding = as_a_terminal(regex)
        return found, () if is_alone else deciding
    if is_alone:
        return regex_reader.whole_match(source, dialect), ()
    raise ValueError(
        r"^ and \b cannot be enforced in a part of a grammar. Remove them, or match "
        "the characters themselves"
    )


def _looks_on(deciding: Ranges) -> str:
    """The cause and the remedy, for a look-ahead that these characters could decide."""
    return (
        "its look-ahead or $ depends on the text after the terminal, such as "
        f"{chr(deciding[0][0])!r}. Remove it, or match those characters in the terminal"
    )
