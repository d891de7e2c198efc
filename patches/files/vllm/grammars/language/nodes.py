# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The nodes of a language's tree. They compare by identity, and may be shared.

A *regex* is made of `Chars`, `Text`, `Seq`, `Alt`, `Repeat` and `Both`. A *part of a
rule* is made of `Seq`, `Alt` and `Repeat` over `Lexeme`, `Ref`, `Guarded`, `Provided`,
`Native` and `Opaque`. Make nodes with the functions here, which simplify as they go.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from .characters import ALL, Ranges

QUANTIFIERS = {"?": (0, 1), "*": (0, None), "+": (1, None)}
"""The least and the most repeats that each sign stands for. None is no bound."""


@dataclass(eq=False, slots=True)
class Node:
    """Nothing changes a node once it is made."""


@dataclass(eq=False, slots=True)
class Chars(Node):
    ranges: Ranges


@dataclass(eq=False, slots=True)
class Text(Node):
    text: str


@dataclass(eq=False, slots=True)
class Seq(Node):
    items: tuple[Node, ...]


@dataclass(eq=False, slots=True)
class Alt(Node):
    items: tuple[Node, ...]


@dataclass(eq=False, slots=True)
class Repeat(Node):
    item: Node
    least: int
    most: int | None
    is_lazy: bool = False


@dataclass(eq=False, slots=True)
class Both(Node):
    """The texts that match all of `items` (one or more) and none of `without`."""

    items: tuple[Node, ...]
    without: tuple[Node, ...] = ()


@dataclass(eq=False, slots=True)
class Lexeme(Node):
    """A regex that llguidance's lexer reads in one piece."""

    item: Node


@dataclass(eq=False, slots=True)
class Ref(Node):
    """A use of a rule, by its name.

    A rule with `Guarded` alternatives has a parameter of 64 bits. `argument` gives it,
    in llguidance's syntax.
    """

    name: str
    argument: str = ""


@dataclass(eq=False, slots=True)
class Guarded(Node):
    """An alternative that is open only while its rule's parameter meets `condition`."""

    item: Node
    condition: str


@dataclass(eq=False, slots=True)
class Provided(Node):
    """The item, which is a dead end if `needed` is one. Only the item is written.

    The search for dead ends cannot read conditions, so this says what they demand.
    """

    item: Node
    needed: Node


@dataclass(eq=False, slots=True)
class Native(Node):
    """Something in llguidance's own syntax, such as a token by its id."""

    source: str


@dataclass(eq=False, slots=True)
class Opaque(Node):
    """A part of a rule that must not be reworked, such as a `%json`.

    To find conflicts with its neighbours, the regex `outline` stands in for it.
    """

    item: Node
    outline: Node


MOST_REPEATS = 2**31 - 2
"""llguidance's highest count. No output is that long, so it stands for no limit."""

Rules = dict[str, Node]
"""A grammar, which begins at the rule `start`."""

EMPTY = Seq(())
"""Matches only the empty text."""
NOTHING = Alt(())
"""Matches no text at all."""
ANY_CHAR = Chars(ALL)
ANY_TEXT = Repeat(ANY_CHAR, 0, None)


def chars(ranges: Ranges) -> Node:
    """A regex for any one of the characters."""
    return Chars(ranges) if ranges else NOTHING


def text(string: str) -> Node:
    """A regex for just this text."""
    return Text(string) if string else EMPTY


def seq(*items: Node) -> Node:
    """The items, one after the other."""
    if NOTHING in items:
        return NOTHING
    kept = tuple(i for i in items if i is not EMPTY) if EMPTY in items else items
    return Seq(kept) if len(kept) > 1 else kept[0] if kept else EMPTY


def alt(items: Iterable[Node]) -> Node:
    """Any one of the items."""
    unique = dict.fromkeys(items)
    unique.pop(NOTHING, None)
    kept = tuple(unique)
    return Alt(kept) if len(kept) > 1 else kept[0] if kept else NOTHING


def repeat(
    item: Node, least: int = 0, most: int | None = None, is_lazy: bool = False
) -> Node:
    """The item from `least` to `most` times. None is no limit."""
    if most is not None and most < least:
        return NOTHING
    if item is NOTHING or least > MOST_REPEATS:
        return NOTHING if least else EMPTY
    if most is not None and most >= MOST_REPEATS:
        most = None
    if item is EMPTY or most == 0:
        return EMPTY
    return item if least == most == 1 else Repeat(item, least, most, is_lazy)


def optional(item: Node) -> Node:
    """The item, or the empty text."""
    return repeat(item, 0, 1)


def both(items: Iterable[Node], without: Iterable[Node] = ()) -> Node:
    """The texts that match all of the items, and none of `without`."""
    kept = tuple(item for item in items if item is not ANY_TEXT) or (ANY_TEXT,)
    banned = tuple(item for item in without if item is not NOTHING)
    if NOTHING in kept or ANY_TEXT in banned:
        return NOTHING
    return Both(kept, banned) if banned or len(kept) > 1 else kept[0]


def lexeme(regex: Node) -> Node:
    """The regex as a part of a rule."""
    return regex if regex is EMPTY or regex is NOTHING else Lexeme(regex)


def guarded(item: Node, condition: str) -> Node:
    """The item as an alternative with this condition."""
    return NOTHING if item is NOTHING else Guarded(item, condition)


def provided(item: Node, needed: Node) -> Node:
    """The item, unless `needed` is a dead end."""
    if item is NOTHING or needed is NOTHING:
        return NOTHING
    return item if needed is EMPTY else Provided(item, needed)


def children(node: Node) -> tuple[Node, ...]:
    """The nodes directly inside this one."""
    if type(node) is Seq or type(node) is Alt:
        return node.items
    if type(node) is Lexeme or type(node) is Repeat or type(node) is Guarded:
        return (node.item,)
    if type(node) is Provided:
        return node.item, node.needed
    return node.items + node.without if type(node) is Both else ()


def descendants(*roots: Node, into_lexemes: bool = True) -> Iterator[Node]:
    """The roots and all nodes inside them, each once. Rules are not followed."""
    seen, waiting = set(roots), list(dict.fromkeys(roots))
    while waiting:
        yield (node := waiting.pop())
        if into_lexemes or not isinstance(node, Lexeme):
            for child in children(node):
                if child not in seen:
                    seen.add(child)
                    waiting.append(child)


def rewriter(change: Callable[[Node], Node | None]) -> Callable[[Node], Node]:
    """A function that gives a node with its parts replaced.

    `change` gives the replacement for a part, or None to have it look inside that part.
    Shared parts stay shared.
    """
    done: dict[Node, Node] = {}

    def rewrite(node: Node) -> Node:
        if node not in done:
            done[node] = change(node) or with_children(
                node, tuple(map(rewrite, children(node)))
            )
        return done[node]

    return rewrite


def with_children(node: Node, new: tuple[Node, ...]) -> Node:
    """The node with these in place of its `children`."""
    if new == children(node):
        return node
    if isinstance(node, Seq):
        return seq(*new)
    if isinstance(node, Alt):
        return alt(new)
    if isinstance(node, Repeat):
        return repeat(new[0], node.least, node.most, node.is_lazy)
    if isinstance(node, Both):
        return both(new[: len(node.items)], new[len(node.items) :])
    if isinstance(node, Guarded):
        return guarded(new[0], node.condition)
    if isinstance(node, Provided):
        return provided(*new)
    return lexeme(new[0])


def is_nullable(regex: Node) -> bool:
    """Whether the regex matches the empty text."""
    if isinstance(regex, Repeat):
        return regex.least == 0 or is_nullable(regex.item)
    if isinstance(regex, Alt):
        return any(map(is_nullable, regex.items))
    if isinstance(regex, Both) and any(map(is_nullable, regex.without)):
        return False
    return isinstance(regex, Seq | Both) and all(map(is_nullable, regex.items))
