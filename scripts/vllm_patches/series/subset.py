"""A series with some of its patches left out, exactly.

Leaving a patch out moves the lines, and may change the context, of those after it. So
the whole series is applied once, and each line remembers which patch wrote it and which
removed it. Any set of patches then has one result, with no search and no conflict.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from difflib import SequenceMatcher

from .apply import Applied
from .patch import Patch
from .sdist import File


@dataclass
class _Line:
    text: bytes
    writer: Patch | None
    """None for a line of upstream's."""
    remover: Patch | None = None


class _History:
    """Every line that one file ever has, in order."""

    def __init__(self, original: File | None) -> None:
        self._lines = [_Line(text, None) for text in _split(original)]
        self._exists = original is not None
        self._creator: Patch | None = None
        """The last patch to create or delete the file."""

    def record(self, patch: Patch, file: File | None) -> set[Patch]:
        """Note what the patch makes of the file. Returns the patches it builds on."""
        live = [at for at, line in enumerate(self._lines) if line.remover is None]
        old, new = [self._lines[at] for at in live], _split(file)
        matcher = SequenceMatcher(None, [line.text for line in old], new)
        built_on = {self._creator}
        for kind, start, end, new_start, new_end in reversed(matcher.get_opcodes()):
            if kind == "equal":
                continue
            for line in old[start:end]:
                line.remover = patch
                if line.text.strip():
                    built_on.add(line.writer)
            inserted = 0 < start == end < len(old)
            if inserted and old[start - 1].writer is old[start].writer:
                built_on.add(old[start].writer)
            place = live[end - 1] + 1 if end else 0
            written = new[new_start:new_end]
            self._lines[place:place] = [_Line(text, patch) for text in written]
        if self._exists != (file is not None):
            self._exists, self._creator = file is not None, patch
        return {other for other in built_on if other is not None}

    def content(self, names: Collection[str]) -> bytes:
        """The file as it is with only the patches of these names."""
        return b"".join(
            line.text
            for line in self._lines
            if (line.writer is None or line.writer.name in names)
            and (line.remover is None or line.remover.name not in names)
        )


class Subsets:
    """The files that any set of a series' patches gives."""

    def __init__(self, applied: Applied) -> None:
        self._applied = applied
        self._histories = {
            p: _History(applied.originals.get(p)) for p in applied.changes
        }
        self.builds_on = {
            patch: {
                other
                for path, file in step.items()
                for other in self._histories[path].record(patch, file)
            }
            for patch, step in applied.steps
        }

    def edited_by(self, names: Collection[str]) -> set[str]:
        """The paths that the patches of these names change."""
        steps = self._applied.steps
        return {path for patch, step in steps if patch.name in names for path in step}

    def file(self, path: str, names: Collection[str]) -> File | None:
        """The file with only the patches of these names. None if there is none."""
        file = self._applied.originals.get(path)
        for patch, step in self._applied.steps:
            if patch.name in names:
                file = step.get(path, file)
        if file and path in self._histories:
            return replace(file, data=self._histories[path].content(names))
        return file


def builds_on(applied: Applied) -> dict[Patch, set[Patch]]:
    """For each patch, those whose lines it changes or writes in the middle of."""
    return Subsets(applied).builds_on


def keep_only(applied: Applied, kept: Collection[Patch]) -> Applied:
    """The series with only these patches. They must include all that they build on."""
    subsets, names, steps = Subsets(applied), set(), []
    for patch, step in applied.steps:
        if patch in kept:
            names.add(patch.name)
            steps.append((patch, {path: subsets.file(path, names) for path in step}))
    return Applied(applied.originals, steps)


def _split(file: File | None) -> list[bytes]:
    return file.data.splitlines(keepends=True) if file else []
