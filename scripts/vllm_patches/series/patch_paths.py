"""Finds the files of a patch that was not made from the top of upstream's tree.

Teams make patches inside site-packages/vllm, or with absolute paths.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from unidiff.patch import PatchedFile

from ..host.errors import Failure
from . import file_diffs, moved, sdist
from .patch import Patch
from .pin import Release

Reading = Callable[[str], str]

# What a path in a diff may mean. The first is git's reading.
_READINGS: list[Reading] = [
    lambda name: name.partition("/")[2],
    lambda name: "vllm/" + f"/{name}".rpartition("/vllm/")[2].removeprefix("/"),
    lambda name: "vllm/" + name.partition("/")[2],
]
_NO_FILE = "/dev/null"
_MODE = r"(?m)^(?:old|new|new file|deleted file) mode \d+"


def are_from_top(patch: Patch) -> bool:
    """Whether its paths leave no doubt."""
    edits = _edits(patch)
    return edits is not None and all(re.match("vllm/(?!vllm/)", e) for e in edits)


def _edits(patch: Patch) -> list[str] | None:
    """None if git cannot read its paths, as when they have no leading folder."""
    with suppress(Failure):
        return patch.edits
    return None


def from_top(release: Release, patch: Patch, earlier: list[Patch]) -> Patch:
    """The patch with the paths under which the files that it changes exist.

    It stays as it is if there are none, or if it renames a file or holds a binary one.
    """
    if any(mark in patch.diff for mark in (b"\nrename from ", b"\nGIT binary patch")):
        return patch
    added = {path for each in [*earlier, patch] for path in each.adds}
    known = added | {path for each in earlier for path in each.edits} | {*moved.load()}
    if (edits := _edits(patch)) is not None:
        known |= sdist.read_remembered(release, edits).keys()
        if known.issuperset(edits):
            return patch
    try:
        diffs = file_diffs.of_patch(patch)
    except Failure:  # git has the last word on whether it is damaged.
        return patch
    changed = [_names(diff) for diff in diffs if not diff.is_added_file]
    possible = {read(n) for read in _READINGS for names in changed for n in names}
    known |= sdist.read_remembered(release, possible).keys()
    for read in _READINGS if changed else []:
        if all(known.intersection(map(read, names)) for names in changed):
            if read is _READINGS[0]:
                break
            parts = (_rewritten(diff, read, known) for diff in diffs)
            return replace(patch, diff=b"".join(parts))
    return patch


def _names(diff: PatchedFile) -> list[str]:
    """The file's new name first: the old one may be that of a copy, as `x.py.orig`."""
    sides = (diff.target_file, diff.source_file)
    return [file_diffs.as_typed(side) for side in sides if side != _NO_FILE]


def _rewritten(diff: PatchedFile, read: Reading, known: set[str]) -> bytes:
    """One file's diff, with git's headers for the path that `read` gives."""
    meant = [read(name) for name in _names(diff)]
    path = next((each for each in meant if each in known), meant[0])
    lines = [f"diff --git a/{path} b/{path}"]
    stated = re.findall(_MODE, str(diff.patch_info or ""))
    old, new = f"a/{path}", f"b/{path}"
    if diff.is_added_file and path not in known:
        old, stated = _NO_FILE, stated or ["new file mode 100644"]
    elif diff.target_file == _NO_FILE:
        new, stated = _NO_FILE, stated or ["deleted file mode 100644"]
    lines += stated + ([f"--- {old}", f"+++ {new}"] if diff else [])
    return "".join(f"{line}\n" for line in lines).encode() + file_diffs.joined(diff)
