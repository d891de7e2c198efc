"""Makes an overlay follow those of our added files that have moved."""

import re
from dataclasses import replace
from pathlib import Path

from unidiff.patch import Hunk

from ..host.errors import say
from ..series import file_diffs, moved, python_files
from ..series.patch import Patch
from . import hunk_places
from .lost_base import Files


class Moves:
    def __init__(self, present: Files) -> None:
        """`present` holds the files that the overlay adds, and those below it."""
        self._code = {path: file.data for path, file in present.items() if file}
        self._places = {
            old: [path for path in dict.fromkeys([old, *new]) if path in present]
            for old, new in moved.load().items()
            if any(path in present for path in new)
        }
        self._modules = {python_files.module_name(old): old for old in self._places}

    def imports(self, text: bytes) -> bytes:
        """The code or diff, with each `from old import name` naming today's module."""
        return re.sub(
            rb"(?<=from )(vllm[\w.]+)(?= import [\s(+-]*(\w+))", self._module, text
        )

    def _module(self, found: re.Match[bytes]) -> bytes:
        """Of a split module, the part that defines the first name."""
        if not (old := self._modules.get(found[1].decode())):
            return found[1]
        if re.search(rb"\b%b\b" % found[2], self._code.get(old, b"")):
            return found[1]
        places = self._places[old]
        definition = re.compile(rb"(?m)^(def |async def |class )?%b\b" % found[2])
        homes = [
            path for path in places if definition.search(self._code.get(path, b""))
        ]
        if not homes and (len(places) > 1 or old.endswith("__init__.py")):
            return found[1]
        return python_files.module_name((homes or places)[0]).encode()

    def patch(self, patch: Patch, folder: Path) -> Patch:
        """The patch, with each hunk for the file in `folder` that has its lines."""
        patch = replace(patch, diff=self.imports(patch.diff))
        if not self._places.keys() & set(patch.edits):
            return patch
        diffs, placed = [], dict[str, list[tuple[int, Hunk]]]()
        for diff in file_diffs.of_patch(patch):
            old = file_diffs.source(diff, patch)
            is_renamed = len(set(file_diffs.named(diff)) & set(patch.edits)) > 1
            is_edit = diff and not (diff.is_added_file or diff.is_removed_file)
            if old not in self._places or is_renamed or not is_edit:
                diffs.append(file_diffs.joined([diff]))
                continue
            for hunk in diff:
                found = {new: _place(hunk, folder / new) for new in self._places[old]}
                new = max(found, key=lambda path: found[path].likeness)
                if new != old and new not in placed:
                    say(f"{patch.name}: {old} is now {new}")
                placed.setdefault(new, []).append((found[new].start, hunk))
        for new, hunks in placed.items():
            diffs.append(
                f"diff --git a/{new} b/{new}\n--- a/{new}\n+++ b/{new}\n".encode()
            )
            in_order = sorted(hunks, key=lambda each: each[0])
            diffs.append(file_diffs.joined([hunk for _, hunk in in_order]))
        return replace(patch, diff=b"".join(diffs))


def _place(hunk: Hunk, file: Path) -> hunk_places.Place:
    lines = file.read_bytes().splitlines(keepends=True)
    return hunk_places.find(lines, hunk, 0, file_diffs.start(hunk))[0]
