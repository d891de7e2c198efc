"""Where a hunk belongs in a file that has changed since the patch was made."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher

from unidiff.patch import Hunk

from ..series import file_diffs

Lines = list[bytes]

_MOST_INSERTED = 30
"""How many lines may have come between those of a hunk that is still recognized."""
_NEAR = 5
"""Within this many lines of where it is expected, a hunk has hardly moved."""
_RECOGNIZED, _CLOSE = 0.5, 0.75
"""The likeness from which a place counts at all, and from which it rivals the best."""
_PATCHED, _INEXACT = 0.99, 0.98
"""The likeness of a hunk's own result, and the most that any other inexact one has."""
_MODULE = re.compile(rb"^ *from \S+ (?=import )")
_DEFINITION = re.compile(rb"( *)(?:class|def|async def) (\w+)")


@dataclass(frozen=True)
class Place:
    start: int
    end: int
    likeness: float
    """The share of the hunk's old text that stands there."""


def find(lines: Lines, hunk: Hunk, first: int, expected: int) -> tuple[Place, str]:
    """The likeliest place from line `first` on, and why that is in doubt, if it is.

    A place of no lines means that none is alike.
    """
    old, new = file_diffs.before(hunk), file_diffs.after(hunk)
    found = [Place(at, at + len(old), 1) for at in exact(lines, hunk) if at >= first]
    if there := [place for place in found if place.start == expected]:
        return there[0], ""
    others = [Place(at, at + len(new), _PATCHED) for at in _starts(lines, new)]
    others += sorted(_alike(lines, old), key=lambda p: (-p.likeness, p.end - p.start))
    for place in others:
        apart = all(p.end <= place.start or place.end <= p.start for p in found)
        if place.start >= first and place.likeness >= _RECOGNIZED and apart:
            found.append(place)
    if not found:
        start = max(first, min(expected, len(lines) - 1))
        return Place(start, start, 0), ""

    home = _home(hunk)
    at_home = [place for place in found if not home or home in _homes(lines, place)]
    found = at_home or found
    found = [place for place in found if place.likeness >= _CLOSE] or found

    def unlikeliness(place: Place) -> tuple[bool, float, int]:
        distance = abs(place.start - expected)
        return distance > _NEAR, -place.likeness, distance

    best = min(found, key=unlikeliness)
    if not at_home:
        return best, f"fits only outside `{home.decode()}`"
    return best, f"fits {len(found)} places" if found[1:] else ""


def exact(lines: Lines, hunk: Hunk) -> list[int]:
    """Where the hunk's old lines stand, other than as a part of its new ones."""
    old, new = file_diffs.before(hunk), file_diffs.after(hunk)
    patched = {at + inner for at in _starts(lines, new) for inner in _starts(new, old)}
    return [at for at in _starts(lines, old) if at not in patched]


def _alike(lines: Lines, old: Lines) -> Iterator[Place]:
    """Each stretch that starts with one of the old lines, and has more of them."""
    # An import is known by its names, as its module may have moved.
    lines, old = ([_MODULE.sub(b"", line) for line in each] for each in (lines, old))
    wanted = {line for line in old if line.strip()}
    for start in (at for at, line in enumerate(lines) if line in wanted):
        window = lines[start : start + len(old) + _MOST_INSERTED]
        matcher = SequenceMatcher(None, old, window, autojunk=False)
        *blocks, _ = matcher.get_matching_blocks()
        shared = sum(_weight(old[at : at + size]) for at, _, size in blocks)
        end = start + blocks[-1].b + blocks[-1].size
        yield Place(start + blocks[0].b, end, min(shared / _weight(old), _INEXACT))


def _home(hunk: Hunk) -> bytes:
    """The class or function named after the hunk's `@@`, unless the hunk leaves it."""
    named = _DEFINITION.match(file_diffs.heading(hunk))
    inside = filter(None, map(_DEFINITION.match, file_diffs.before(hunk)))
    return named[2] if named and all(each[1] for each in inside) else b""


def _homes(lines: Lines, place: Place) -> list[bytes]:
    """The last definition above the place, and the last one at the top level."""
    above = list(filter(None, map(_DEFINITION.match, lines[: place.start])))
    return [each[2] for each in above[-1:] + [d for d in above if not d[1]][-1:]]


def _weight(lines: Lines) -> int:
    return sum(len(line.strip()) for line in lines)


def _starts(lines: Lines, wanted: Lines) -> list[int]:
    starts = range(len(lines) - len(wanted) + 1)
    return [at for at in starts if lines[at : at + len(wanted)] == wanted]
