"""Rebuilds the files that a patch was made against.

A three-way merge needs them, and a patch holds only the lines around its changes. So
those lines are put back into today's file. Whatever differs there then counts as
today's change, which git merges or marks as a conflict. git alone would refuse such a
patch and mark nothing, or, with less context, put a hunk into its function's twin.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher

from unidiff.patch import PatchedFile

from ..host.errors import Failure
from ..series import file_diffs
from ..series.patch import Patch
from ..series.sdist import File
from . import hunk_places
from .hunk_places import Lines, Place

Files = Mapping[str, File | None]


@dataclass(frozen=True)
class Base:
    files: dict[str, File]
    patch: Patch
    """The patch, with the line numbers that its hunks have in these files."""
    doubts: list[str]
    """A line for each hunk that may belong in another place."""


def of_patch(
    patch: Patch,
    today: Files,
    earlier: Sequence[Files],
    blob: Callable[[str], File | None],
) -> Base:
    """Files to which the patch applies. Raises `Failure` for one that is unknown.

    `earlier` holds other versions of the files. `blob` looks one up by its id in git.
    """
    files, doubts, moved = {}, [], []
    for diff in file_diffs.of_patch(patch):
        path = file_diffs.source(diff, patch)
        current = today.get(path)
        executable = bool(current and current.executable)
        if diff.is_added_file and (current is None or current.data):
            continue
        if diff.target_file == "/dev/null":
            content = file_diffs.before(diff[0]) if diff else []
            files[path] = File(b"".join(content), executable)
            continue
        if any(file_diffs.start(h) and not any(x.is_context for x in h) for h in diff):
            raise Failure(
                f"{patch.where(path)}: it has no lines around its changes, by which "
                "to find their place. Make the diff again, without -U0."
            )
        stated = re.search(r"(?m)^index (\w+)\.\.", str(diff.patch_info))
        known = [stated and blob(stated[1]), current, *(f.get(path) for f in earlier)]
        if not (versions := [_lines(file) for file in known if file]):
            raise Failure(
                f"{patch.where(path)}: it changes {path}, which this release does not "
                "have. Correct that path, or take that file's part out of the patch."
            )
        # Without today's file, git may still find where an earlier one has moved.
        lines = _lines(current) if current else versions[0]
        model = _likeliest(diff, versions) or lines
        found = list(_places(diff, model))
        doubts += [
            f"hunk #{number} {doubt} in {path}"
            for number, (_, doubt) in enumerate(found, 1)
            if doubt
        ]
        places = _carried_over([place for place, _ in found], model, lines)
        lines, starts = _put_back(diff, places, lines)
        files[path] = File(b"".join(lines), executable)
        moved.append((diff, starts))
    return Base(files, replace(patch, diff=file_diffs.moved(patch, moved)), doubts)


def _likeliest(diff: PatchedFile, versions: list[Lines]) -> Lines | None:
    """The first version that has every hunk's lines, at its own place if one does."""
    for in_place in (True, False):
        for lines in versions:
            fits = ((hunk_places.exact(lines, h), file_diffs.start(h)) for h in diff)
            if all(own in starts if in_place else starts for starts, own in fits):
                return lines
    return None


def _places(diff: PatchedFile, lines: Lines) -> Iterator[tuple[Place, str]]:
    """Each hunk is expected to have moved as far as the one before it."""
    done = shift = 0
    for hunk in diff:
        own = file_diffs.start(hunk)
        place, doubt = hunk_places.find(lines, hunk, done, own + shift)
        done, shift = place.end, place.start - own
        yield place, doubt


def _carried_over(places: list[Place], old: Lines, new: Lines) -> list[Place]:
    """The places in `new` that have become of these in `old`.

    `old` itself is no base: `git checkout --theirs` would then undo other patches.
    """
    if old == new:
        return places
    became = {}
    for kind, first, last, start, end in SequenceMatcher(None, old, new).get_opcodes():
        for step, line in enumerate(range(first, last)):
            same = (start + step, start + step + 1)
            became[line] = same if kind == "equal" else (start, end)
    carried = []
    for place in places:
        start = became[place.start][0] if place.start < len(old) else len(new)
        end = became[place.end - 1][1] if place.end > place.start else start
        carried.append(replace(place, start=start, end=end))
    return carried


def _put_back(
    diff: PatchedFile, places: list[Place], lines: Lines
) -> tuple[Lines, list[int]]:
    """The lines with each hunk's old ones at its place, and where those then start."""
    result: Lines = []
    starts, done = [], 0
    for hunk, place in zip(diff, places, strict=True):
        result += lines[done : place.start]
        starts.append(len(result))
        result += file_diffs.before(hunk)
        done = len(lines) if file_diffs.ends_file(hunk) else max(done, place.end)
    return result + lines[done:], starts


def _lines(file: File) -> Lines:
    return file.data.splitlines(keepends=True)
