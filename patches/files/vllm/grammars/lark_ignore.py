# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Lark's `%ignore`, as a regex before each terminal.

As in Lark, ignored text is matched greedily: a comment does not end before its line.
"""

import functools

from .language.automata import (
    Automaton,
    Letters,
    Paths,
    after_a_match,
    join_paths,
    not_starting_with,
)
from .language.characters import Ranges, complement, difference, ranges_of, union
from .language.greed import Spacing
from .language.nodes import (
    EMPTY,
    NOTHING,
    Chars,
    Lexeme,
    Node,
    Text,
    alt,
    is_nullable,
    lexeme,
    optional,
    seq,
)


class Ignored:
    """Adds the text that a grammar's `%ignore` allows, if any, around its terminals."""

    def __init__(self, regexes: list[Node]) -> None:
        self.spacings: dict[Node, Spacing] = {}
        self._spaced: dict[Node, list[Node]] = {}
        regexes = [not_starting_with(regex, ()) for regex in regexes]
        # For each regex: the characters that would prolong a match, and those that are
        # a match by themselves.
        self._going_on: list[Ranges] = []
        self._alone: list[Ranges] = []
        for regex in regexes:
            automaton = Automaton(regex, letters := Letters([regex]))
            going_on = after_a_match(automaton, automaton)[1]
            alone = (b for b, then in automaton.steps(automaton.start) if then.can_end)
            self._going_on.append(letters.ranges(going_on))
            self._alone.append(letters.ranges(sum(alone)))
        paths: Paths = {"begin": dict(enumerate(regexes))}
        for number, banned in enumerate(self._going_on):
            after = (not_starting_with(regex, banned) for regex in regexes)
            paths[number] = dict(enumerate(after))
        self._paths = paths
        self._runs = functools.cache(self._runs_anew)

    def before(self, terminal: Node) -> Node:
        """The part of a rule that is the terminal, after any ignored text."""
        if not self._alone or terminal is NOTHING:
            return lexeme(terminal)
        if terminal not in self._spaced:
            # No separator may precede a match that begins with one, so those go apart.
            alone = union(*self._alone)
            parts = [not_starting_with(terminal, b) for b in (alone, complement(alone))]
            self._spaced[terminal] = [
                self._with_runs(part) for part in parts if part is not NOTHING
            ]
        spaced = alt(map(lexeme, self._spaced[terminal]))
        return optional(spaced) if is_nullable(terminal) else spaced

    def any_of(self, options: list[Node]) -> Node:
        """The part of a rule for any of the options.

        Those that are fixed words become one terminal, as there may be thousands.
        """
        words: dict[Node, Node] = {}
        for option in options:
            spacing = isinstance(option, Lexeme) and self.spacings.get(option.item)
            if spacing and isinstance(spacing.terminal, Text):
                words[option] = spacing.terminal
        others = (option for option in options if option not in words)
        return alt([self.before(alt(words.values())), *others])

    def before_anything(self) -> Node:
        """The part of a rule for ignored text before a `%json` or a token.

        It is only text that nothing but whitespace could prolong, so that it cannot
        swallow what follows.
        """
        spaces = ranges_of(" \t\n\r\f\v")
        lasts = (n for n, on in enumerate(self._going_on) if not difference(on, spaces))
        return self._alone_in_a_rule(self._runs(*lasts))

    def at_the_end(self) -> Node:
        """The part of a rule for any ignored text, after the last terminal."""
        return self._alone_in_a_rule(self._runs(*range(len(self._alone))))

    def _runs_anew(self, *lasts: int) -> Node:
        """A regex for any run of ignored text whose last regex has such a number."""
        ending = {last: {**self._paths[last], "end": EMPTY} for last in lasts}
        return join_paths(self._paths | ending)

    def _alone_in_a_rule(self, regex: Node) -> Node:
        if regex is not NOTHING:
            separators = Chars(union(*self._alone))
            self.spacings[regex] = Spacing(NOTHING, separators, self.before)
        return optional(lexeme(regex))

    def _with_runs(self, terminal: Node) -> Node:
        """A regex for the terminal, after any ignored text that cannot swallow it."""
        after = [not_starting_with(terminal, banned) for banned in self._going_on]
        free = [number for number, regex in enumerate(after) if regex is terminal]
        whole = seq(optional(self._runs(*free)), terminal)
        others = (seq(self._runs(n), t) for n, t in enumerate(after) if n not in free)
        spaced = alt([whole, *others])
        separators = Chars(union(*(self._alone[number] for number in free)))
        self.spacings[spaced] = Spacing(terminal, separators, self.before)
        return spaced
