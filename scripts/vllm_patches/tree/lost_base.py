"""Finds, or rebuilds, the files that a patch was made against.

A three-way merge needs them, and a patch holds only the lines around its changes. Where
no known version of a file has those lines, they are put into today's file at the place
most like them. Whatever differs there then counts as today's change, which git merges
or marks as a conflict.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher

from unidiff.patch import Hunk, PatchedFile

from ..series import file_diffs
from ..series.patch import Patch
from ..series.sdist import File

Lines = list[bytes]
Files = Mapping[str, File | None]

_MOST_INSERTED = 30
"""How many lines may have come between those of a hunk that is still recognized."""


def of_patch(
    patch: Patch,
    today: Files,
    earlier: Sequence[Files],
    blob: Callable[[str], File | None],
) -> dict[str, File]:
    """Files to which the patch's diff applies, though perhaps at other lines.

    `earlier` holds other versions of the files. `blob` looks one up by its id in git.
    """
    base = {}
    for diff in file_diffs.of_patch(patch):
        path = file_diffs.source(diff, patch)
        current = today.get(path)
        if diff.is_added_file and (current is None or current.data):
            continue
        stated = re.search(r"(?m)^index (\w+)\.\.", str(diff.patch_info))
        known = [stated and blob(stated[1]), current, *(f.get(path) for f in earlier)]
        base[path] = _of_file(diff, [file for file in known if file], current)
    return base


def doubts(patch: Patch, base: Files) -> Iterator[str]:
    """A line for each hunk that has moved, and fits in more than one place."""
    for diff in file_diffs.of_patch(patch):
        path = file_diffs.source(diff, patch)
        for number, hunk in enumerate(diff, 1):
            places = _places(_lines(base.get(path)), file_diffs.before(hunk))
            if len(places) > 1 and hunk.source_start - 1 not in places:
                yield f"hunk #{number} fits {len(places)} places in {path}"


def _of_file(diff: PatchedFile, known: list[File], current: File | None) -> File:
    executable = bool(current and current.executable)
    if diff.target_file == "/dev/null" and diff:
        return File(b"".join(file_diffs.before(diff[0])), executable)
    for in_place in (True, False):
        for file in known:
            if all(_fits(_lines(file), hunk, in_place) for hunk in diff):
                return File(file.data, executable)
    lines = _lines(current or next(iter(known), None))
    done = shift = 0
    for hunk in diff:
        old = file_diffs.before(hunk)
        start, end = _region(lines, hunk, done, hunk.source_start - 1 + shift)
        lines[start:end] = old
        done, shift = start + len(old), start - (hunk.source_start - 1)
    return File(b"".join(lines), executable)


def _fits(lines: Lines, hunk: Hunk, in_place: bool) -> bool:
    places = _unpatched_places(lines, hunk)
    return max(hunk.source_start - 1, 0) in places if in_place else bool(places)


def _unpatched_places(lines: Lines, hunk: Hunk) -> list[int]:
    """Where the hunk's old lines stand, other than as a part of its new ones."""
    old, new = file_diffs.before(hunk), file_diffs.after(hunk)
    patched = {at + inner for at in _places(lines, new) for inner in _places(new, old)}
    return [at for at in _places(lines, old) if at not in patched]


def _region(lines: Lines, hunk: Hunk, first: int, expected: int) -> tuple[int, int]:
    """The lines from `first` on that stand for the hunk's. Empty if none do."""
    old, new = file_diffs.before(hunk), file_diffs.after(hunk)
    for places, size in [
        (_unpatched_places(lines, hunk), len(old)),
        (_places(lines, new), len(new)),
    ]:
        if later := [at for at in places if at >= first]:
            start = min(later, key=lambda at: abs(at - expected))
            return start, start + size

    wanted = {line for line in old if line.strip()}
    starts = (at for at in range(first, len(lines)) if lines[at] in wanted)
    alike = [_alike(lines, old, start) for start in starts]
    weight, start, end = max(
        alike,
        key=lambda found: (found[0], found[1] - found[2], -abs(found[1] - expected)),
        default=(0, 0, 0),
    )
    if 2 * weight >= _weight(old) > 0:
        return start, end
    start = max(first, min(expected, len(lines) - 1))
    return start, start


def _alike(lines: Lines, old: Lines, start: int) -> tuple[int, int, int]:
    """How much of `old` the lines from `start` on share, and from where to where."""
    window = lines[start : start + len(old) + _MOST_INSERTED]
    *blocks, _ = SequenceMatcher(
        None, old, window, autojunk=False
    ).get_matching_blocks()
    weight = sum(_weight(old[at : at + size]) for at, _, size in blocks)
    return weight, start + blocks[0].b, start + blocks[-1].b + blocks[-1].size


def _weight(lines: Lines) -> int:
    return sum(len(line.strip()) for line in lines)


def _places(lines: Lines, wanted: Lines) -> list[int]:
    starts = range(len(lines) - len(wanted) + 1)
    return [at for at in starts if lines[at : at + len(wanted)] == wanted]


def _lines(file: File | None) -> Lines:
    return file.data.splitlines(keepends=True) if file else []
