"""A file's edits, in a form that finds its place in a vendor's copy of the file."""

from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import count

CONTEXT = 3
# Stands before a file's first line and after its last. No real line is empty.
_EDGE = ""
# This encoding gives each byte a character, and back.
_BYTES = "latin-1"


class Mismatch(Exception):
    """Says why a file cannot take its change."""


@dataclass(frozen=True)
class Hunk:
    line: int
    """Where it starts in upstream's file. Only messages use that."""
    above: list[str]
    old: list[str]
    new: list[str]
    below: list[str]

    def places(self, lines: list[str]) -> list[int]:
        """Each index at which `old` stands between `above` and `below`."""
        wanted = self.above + self.old + self.below
        return [
            at + len(self.above)
            for at, line in enumerate(lines)
            if line == wanted[0] and lines[at : at + len(wanted)] == wanted
        ]


def between(before: bytes, after: bytes) -> list[Hunk]:
    """The hunks that make `after`, each with enough context to fit only one place."""
    old, new, found = _lines(before), _lines(after), []
    edits = SequenceMatcher(None, old[1:-1], new[1:-1]).get_opcodes()
    for kind, *indices in edits:
        start, end, new_start, new_end = (index + 1 for index in indices)
        for size in count(CONTEXT) if kind != "equal" else ():
            above, below = old[max(start - size, 0) : start], old[end : end + size]
            hunk = Hunk(start, above, old[start:end], new[new_start:new_end], below)
            if len(hunk.places(old)) == 1:
                found.append(hunk)
                break
    return found


def apply(hunks: list[Hunk], data: bytes) -> bytes:
    """The edited file. Raises `Mismatch` unless each hunk fits one place, in order."""
    lines, result, done = _lines(data), [], 0
    for hunk in hunks:
        places, where = hunk.places(lines), f"around upstream's line {hunk.line}"
        if not places:
            raise Mismatch(f"it differs {where}")
        if places[1:]:
            raise Mismatch(f"the code {where} is there {len(places)} times")
        if places[0] < done:
            raise Mismatch(f"the code {where} has moved above an earlier change")
        result += lines[done : places[0]] + hunk.new
        done = places[0] + len(hunk.old)
    return "".join(result + lines[done:]).encode(_BYTES)


def _lines(data: bytes) -> list[str]:
    lines = [line.decode(_BYTES) for line in data.splitlines(keepends=True)]
    return [_EDGE, *lines, _EDGE]
