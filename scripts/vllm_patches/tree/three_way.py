"""Three-way merges of a text, a value and an order, for what git cannot finish."""

import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..host import git

T = TypeVar("T")
_CONFLICT = re.compile(
    rb"(?ms)^<{41} .*?\n(.*?)^\|{41} .*?\n(.*?)^={41}\r?\n(.*?)^>{41} .*?\n"
)


class Piece(NamedTuple):
    """A stretch of a file, as each side has it."""

    ours: bytes
    base: bytes
    theirs: bytes

    @classmethod
    def agreed(cls, text: bytes) -> "Piece":
        return cls(text, text, text)

    @classmethod
    def joined(cls, pieces: Iterable["Piece"]) -> "Piece":
        return cls(*map(b"".join, zip(cls.agreed(b""), *pieces, strict=True)))

    @property
    def is_conflict(self) -> bool:
        return self.ours != self.theirs


def merge(sides: Piece) -> list[Piece]:
    """git's merge of a text: a piece for each merged line, and for each conflict."""
    with tempfile.TemporaryDirectory() as name:
        for side, text in sides._asdict().items():
            Path(name, side).write_bytes(text)
        options = ["--stdout", "--diff3", "--marker-size=41"]
        done = git.run(Path(name), "merge-file", *options, *sides._fields)
    if done.stderr:  # A binary file.
        return [sides]
    pieces, parts = list[Piece](), _CONFLICT.split(done.stdout)
    for at in range(0, len(parts), 4):
        pieces += map(Piece.agreed, parts[at].splitlines(keepends=True))
        pieces += [Piece(*parts[at + 1 : at + 4])] if parts[at + 1 :] else []
    return pieces


def value(ours: T, base: T, theirs: T) -> T:
    """The side that has changed, and ours if both have."""
    return theirs if ours == base else ours


def members(ours: list[T], base: list[T], theirs: list[T]) -> list[T]:
    """The list with both sides' additions and removals, in our order."""
    removed = set(base) - (set(ours) & set(theirs))
    return [each for each in woven(ours, theirs) if each not in removed]


def woven(order: list[T], other: list[T]) -> list[T]:
    """`order` with the rest of `other`, each after what it follows there."""
    result, at = list(order), 0
    for each in other:
        if each not in result:
            result.insert(at, each)
        at = result.index(each) + 1
    return result
