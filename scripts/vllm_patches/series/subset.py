"""A series with some of its patches left out, exactly.

Leaving a patch out moves the lines, and may change the context, of those after it. So
the whole series is applied once, and each line remembers which patch wrote it and which
removed it. Any set of patches then has one result, with no search and no conflict.
"""

from collections.abc import Collection
from dataclasses import dataclass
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

    def content(self, kept: Collection[Patch]) -> bytes:
        """The file as it is with only these of the patches recorded so far."""
        names = {patch.name for patch in kept}
        return b"".join(
            line.text
            for line in self._lines
            if (line.writer is None or line.writer.name in names)
            and (line.remover is None or line.remover.name not in names)
        )


def builds_on(applied: Applied) -> dict[Patch, set[Patch]]:
    """For each patch, those whose lines it changes or writes in the middle of."""
    histories = _histories(applied)
    return {
        patch: {
            other
            for path, file in step.items()
            for other in histories[path].record(patch, file)
        }
        for patch, step in applied.steps
    }


def keep_only(applied: Applied, kept: Collection[Patch]) -> Applied:
    """The series with only these patches. They must include all that they build on."""
    histories = _histories(applied)
    steps = []
    for patch, step in applied.steps:
        for path, file in step.items():
            histories[path].record(patch, file)
        if patch in kept:
            changes = {
                path: file and File(histories[path].content(kept), file.executable)
                for path, file in step.items()
            }
            steps.append((patch, changes))
    return Applied(applied.originals, steps)


def _histories(applied: Applied) -> dict[str, _History]:
    return {path: _History(applied.originals.get(path)) for path in applied.changes}


def _split(file: File | None) -> list[bytes]:
    return file.data.splitlines(keepends=True) if file else []
