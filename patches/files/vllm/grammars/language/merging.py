# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Makes each part of a grammar that needs no recursion a single lexeme.

The lexer is many times as fast as the parser, and within a lexeme it is not greedy.
"""

from collections import defaultdict
from itertools import groupby

from .nodes import (
    EMPTY,
    NOTHING,
    Alt,
    Lexeme,
    Node,
    Opaque,
    Ref,
    Repeat,
    Rules,
    Seq,
    alt,
    children,
    descendants,
    lexeme,
    optional,
    repeat,
    seq,
    with_children,
)

_DEEPEST = 24
"""How many levels of rules are merged into one lexeme."""


def with_loops(rules: Rules) -> Rules:
    """The same language, with `a: "x" a | "y"` as `a: "x"* "y"`, and its mirror image.

    As written, the parser's work for each character would grow with the output.
    """
    return {name: _as_loop(name, body) for name, body in rules.items()}


def _as_loop(name: str, body: Node) -> Node:
    def is_itself(node: Node) -> bool:
        return isinstance(node, Ref) and node.name == name

    before, after, middle = [], [], []
    for option in _options(body):
        items = option.items if isinstance(option, Seq) and option.items else (option,)
        if is_itself(items[-1]):
            before.append(seq(*items[:-1]))
        elif is_itself(items[0]):
            after.append(seq(*items[1:]))
        else:
            middle.append(option)
    if not before and not after:
        return body
    if any(map(is_itself, descendants(*before, *after, *middle, into_lexemes=False))):
        return body
    return seq(repeat(alt(before)), alt(middle), repeat(alt(after)))


def _options(node: Node) -> list[Node]:
    """The node's alternatives. One that ends in `x?` counts with and without `x`."""
    if isinstance(node, Alt):
        return [option for item in node.items for option in _options(item)]
    if isinstance(node, Repeat) and (node.least, node.most) == (0, 1):
        return [EMPTY, *_options(node.item)]
    if isinstance(node, Seq) and node.items:
        *first, last = node.items
        if isinstance(last, Repeat) and (last.least, last.most) == (0, 1):
            return [seq(*first), seq(*first, *_flat(last.item))]
    return [node]


def _flat(node: Node) -> tuple[Node, ...]:
    return node.items if isinstance(node, Seq) else (node,)


def merged(rules: Rules) -> Rules:
    """The same language, in as few lexemes as possible."""
    regexes = _regular_rules(rules)

    def merge(node: Node) -> Node:
        if (regex := _as_regex(node, regexes)) is not None:
            return lexeme(regex)
        if isinstance(node, Repeat) and node.least <= 1 and node.most is None:
            return merge_loop(node)
        if not isinstance(node, Seq | Alt):
            return with_children(node, tuple(map(merge, children(node))))
        pairs = [(item, _as_regex(item, regexes)) for item in node.items]
        if isinstance(node, Alt):
            together = lexeme(alt(regex for _, regex in pairs if regex))
            return alt([together, *(merge(item) for item, regex in pairs if not regex)])
        parts: list[Node] = []
        for is_regular, run in groupby(pairs, lambda pair: pair[1] is not None):
            if is_regular:
                parts.append(lexeme(seq(*(regex for _, regex in run if regex))))
            else:
                parts += [merge(item) for item, _ in run]
        return seq(*parts)

    def merge_loop(loop: Repeat) -> Node:
        """The loop `(TEXT | x)*` as `TEXTS? (x TEXTS?)*`: no lexeme follows itself."""
        item = loop.item
        choice = rules[item.name] if isinstance(item, Ref) else item
        options = choice.items if isinstance(choice, Alt) else ()
        pairs = [(option, _as_regex(option, regexes)) for option in options]
        texts = repeat(alt(regex for _, regex in pairs if regex), 1)
        if texts is NOTHING:
            return repeat(merge(item), loop.least)
        if choice not in others:
            others[choice] = Ref(f"other {len(others)}")
            rest = alt(option for option, regex in pairs if not regex)
            waiting.append((others[choice].name, rest))
        more = seq(others[choice], optional(lexeme(texts)))
        return alt([seq(lexeme(texts), repeat(more)), repeat(more, loop.least)])

    if "start" in regexes:
        return {"start": lexeme(regexes["start"])}
    others: dict[Node, Ref] = {}
    waiting = [(name, body) for name, body in rules.items() if name not in regexes]
    return {name: merge(body) for name, body in waiting}


def _regular_rules(rules: Rules) -> dict[str, Node]:
    """A regex for each rule that needs no recursion, by the rule's name."""
    uses, users = {}, defaultdict(list)
    for name, body in rules.items():
        inside = descendants(body, into_lexemes=False)
        uses[name] = dict.fromkeys(n.name for n in inside if isinstance(n, Ref))
        for used in uses[name]:
            users[used].append(name)
    regexes: dict[str, Node] = {}
    ready = [name for name in rules if not uses[name]]
    for _ in range(_DEEPEST):
        found, ready = ready, []
        for name in found:
            if (regex := _as_regex(rules[name], regexes)) is not None:
                regexes[name] = regex
                for user in users[name]:
                    del uses[user][name]
                    if not uses[user]:
                        ready.append(user)
    return regexes


def _as_regex(node: Node, regexes: dict[str, Node]) -> Node | None:
    """The part of a rule as a regex, or None if it uses a rule not in `regexes`."""
    if isinstance(node, Lexeme):
        return node.item
    if isinstance(node, Ref):
        return regexes.get(node.name)
    if isinstance(node, Opaque):
        return None
    inner = []
    for child in children(node):
        if (regex := _as_regex(child, regexes)) is None:
            return None
        inner.append(regex)
    return with_children(node, tuple(inner))
