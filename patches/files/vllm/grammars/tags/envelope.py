# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The text around a tag's pieces, as a tree, and the states of an output within it.

Nodes compare by identity. A state is a set, since a text may have several readings.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Optional

LONGEST_STOP = 256
_MOST_THREADS = 200_000


class Node:
    """Nothing changes a node once it is made."""


Thread = Optional[tuple[Node, Any, "Thread"]]  # noqa: UP045
"""One way for the output to go on, or None if it may end.

It holds a node, how far that node has got (None at first), and the thread that follows.
"""
State = frozenset[Thread]
"""Threads that stand at a `Text`, a `Token`, a `Free` or a `Hole`, or at the end."""


@dataclass(eq=False)
class Text(Node):
    data: bytes


@dataclass(eq=False)
class Token(Node):
    id: int


class Stops:
    """Texts that must not occur somewhere."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self.texts = tuple(text.encode() for text in dict.fromkeys(texts) if text)
        if any(len(text) > LONGEST_STOP for text in self.texts):
            raise ValueError(f"an end or a trigger has over {LONGEST_STOP} bytes")

    @cached_property
    def _all_beginnings(self) -> tuple[bytes, ...]:
        """What they begin with, short of the whole."""
        return tuple({t[:size] for t in self.texts for size in range(1, len(t))})

    def first_end(self, text: bytes, start: int = 0) -> int | None:
        """Where the first of them ends in the text, beyond `start`."""
        places = ((text.find(t, max(0, start + 1 - len(t))), t) for t in self.texts)
        return min((at + len(t) for at, t in places if at >= 0), default=None)

    def open_end(self, text: bytes) -> bytes:
        """The longest end of the text with which one of them begins."""
        if not text.endswith(self._all_beginnings):
            return b""
        return max(filter(text.endswith, self._all_beginnings), key=len)

    def rests(self, text: bytes) -> list[bytes]:
        """What would complete one that the text has begun."""
        end = self.open_end(text)
        begun = [end[at:] for at in range(len(end))]
        return [t[len(b) :] for b in begun for t in self.texts if t.startswith(b)]


@dataclass(eq=False)
class Free(Node):
    """Any text without the stops."""

    stops: Stops


@dataclass(eq=False)
class Hole(Node):
    """A text of the piece's language, without the stops."""

    piece: Any
    stops: Stops
    tail: bytes = b""
    """Text that always follows. It is compiled with the piece, as tokens span both."""
    is_key: bool = False
    """Whether it is the key of one of the `others` in a `Members`."""

    @cached_property
    def tails(self) -> Stops:
        """For finding the tail in a text."""
        return Stops([self.tail.decode()])


@dataclass(eq=False)
class Row(Node):
    items: tuple[Node, ...]


@dataclass(eq=False)
class Choice(Node):
    items: tuple[Node, ...]


@dataclass(eq=False)
class Loop(Node):
    item: Node
    least: int = 0
    most: int | None = None


@dataclass(eq=False)
class Later(Node):
    """The node that `make` gives when an output first gets here."""

    make: Callable[[], Node]

    @cached_property
    def node(self) -> Node:
        return self.make()


class Other(NamedTuple):
    """A member whose key no keyword names."""

    key: Hole
    after: Node


@dataclass(eq=False)
class Members(Node):
    """An object's members, with no key twice. Only required keys keep their order.

    Its threads hold the keys so far: in a tuple, once `before_key` has come again.
    """

    before_key: Node
    named: Mapping[str, Node]
    required: list[str]
    others: list[Other] = field(default_factory=list)
    needs: list[tuple[str, str]] = field(default_factory=list)
    """Pairs of keys. An object that has the first must have the second."""
    least: int = 0
    most: int | None = None

    def onward(self, used: frozenset[str], rest: Thread) -> Iterator[Thread]:
        """The threads that may follow the members with these keys."""
        is_met = all(other in used for key, other in self.needs if key in used)
        if is_met and len(used) >= self.least and used.issuperset(self.required):
            yield rest
        if next(self.next_keys(used, rest), None):
            yield self.before_key, None, (self, (used,), rest)

    def next_keys(self, used: frozenset[str], rest: Thread) -> Iterator[Thread]:
        """The threads that may follow `before_key` then."""
        due = dict.fromkeys(key for key in self.required if key not in used)
        first = next(iter(due), None)
        has_room = self.most is None or len(used) + len(due) < self.most
        for key, member in self.named.items():
            if key not in used and (key == first if key in due else has_room):
                yield member, None, (self, used | {key}, rest)
        for key_hole, after in self.others if has_room else ():
            yield key_hole, None, (after, None, (self, used, rest))


def row(*items: Node) -> Node:
    """The items, one after the other."""
    return items[0] if len(items) == 1 else Row(items)


def choice(items: Iterable[Node]) -> Node:
    """Any one of the items."""
    every = tuple(items)
    return every[0] if len(every) == 1 else Choice(every)


def settled(threads: Iterable[Thread]) -> State:
    """The state that the threads reach without any text.

    Raises `ValueError` if it has too many readings.
    """
    found, seen, waiting = [], set(), list(threads)
    while waiting:
        if (thread := waiting.pop()) in seen:
            continue
        seen.add(thread)
        if len(seen) > _MOST_THREADS:
            raise ValueError("the tag has too many readings. Lower its repeats")
        if thread is None or isinstance(thread[0], Text | Token | Hole):
            found.append(thread)
            continue
        node, done, rest = thread
        if isinstance(node, Free):
            found.append(thread)
            waiting.append(rest)
        elif isinstance(node, Row):
            # Item by item, as Python hashes a thread by recursion, with no guard.
            if (at := done or 0) + 1 < len(node.items):
                rest = node, at + 1, rest
            waiting.append((node.items[at], None, rest) if node.items else rest)
        elif isinstance(node, Choice):
            waiting += [(item, None, rest) for item in node.items]
        elif isinstance(node, Loop):
            if (count := done or 0) >= node.least:
                waiting.append(rest)
            if count != node.most:
                count = min(count + 1, node.most or node.least)
                waiting.append((node.item, None, (node, count or None, rest)))
        elif isinstance(node, Members) and isinstance(done, tuple):
            waiting += node.next_keys(done[0], rest)
        elif isinstance(node, Members):
            waiting += node.onward(done or frozenset(), rest)
        else:
            assert isinstance(node, Later)
            waiting.append((node.node, None, rest))
    return frozenset(found)


def after_byte(state: State, byte: int) -> State:
    """The state of the threads that take this byte as fixed or free text."""
    moved: list[Thread] = []
    for node, done, rest in filter(None, state):
        if isinstance(node, Text) and node.data[done := done or 0] == byte:
            moved.append((node, done + 1, rest) if done + 1 < len(node.data) else rest)
        elif isinstance(node, Free):
            text = (done or b"") + bytes([byte])
            if not text.endswith(node.stops.texts):
                moved.append((node, node.stops.open_end(text) or None, rest))
    return settled(moved)


def after_marker(state: State, token_id: int) -> State:
    """The state of the threads that wait for this very token."""
    return settled(
        rest
        for node, _, rest in filter(None, state)
        if isinstance(node, Token) and node.id == token_id
    )


def after_key(rest: Thread, key: str) -> State:
    """The state after the hole of an unnamed key. It is empty if that key has come."""
    assert rest and rest[2]
    after, (members, used, outer) = rest[0], rest[2]
    if key in used:
        return frozenset()
    return settled([(after, None, (members, used | {key}, outer))])


def next_bytes(state: State) -> set[int]:
    """The bytes with which fixed text can go on."""
    threads = filter(None, state)
    return {n.data[done or 0] for n, done, _ in threads if isinstance(n, Text)}


def fixed_start(node: Node, then: bytes = b"") -> bytes:
    """The start of the text before any marker, if `then` follows the node."""
    if isinstance(node, Row):
        for item in reversed(node.items):
            then = fixed_start(item, then)
        return then
    return (node.data + then)[:LONGEST_STOP] if isinstance(node, Text) else b""


def holes_in(node: Node) -> Iterator[Hole]:
    """All holes within the node of a part."""
    if isinstance(node, Hole):
        yield node
    inner: Iterable[Node] = node.items if isinstance(node, Row | Choice) else ()
    if isinstance(node, Members):
        inner = [*node.named.values(), *(n for other in node.others for n in other)]
    for each in inner:
        yield from holes_in(each)
