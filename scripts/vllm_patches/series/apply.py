"""Applies a series exactly: no fuzz, no offset, nothing skipped."""

import re
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ..host import files, git
from ..host.errors import Failure
from . import added_files, sdist
from .patch import Patch
from .pin import Release
from .sdist import Changes, File


@dataclass(frozen=True)
class Applied:
    originals: dict[str, File]
    """Upstream's version of each file that the series touches."""
    steps: list[tuple[Patch, Changes]]

    @property
    def changes(self) -> Changes:
        """The final state of each file that the series touches."""
        return {path: file for _, step in self.steps for path, file in step.items()}

    @property
    def digest(self) -> str:
        """Stands for the series: each patch and the files that it adds, in order."""
        parts: list[bytes | str] = []
        for patch, step in self.steps:
            parts += [patch.name, patch.render()]
            parts += [file.data for path in patch.adds if (file := step[path])]
        return files.digest(*parts)


def apply(
    release: Release, patches: list[Patch], also_read: Collection[str] = ()
) -> Applied:
    """What each patch makes of upstream's files. Raises `Failure` if one is inexact.

    `also_read` names more of upstream's files for the result's `originals`.
    """
    touched = {path for patch in patches for path in patch.edits + patch.adds}
    originals = sdist.read_remembered(release, touched | set(also_read))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sdist.place(originals, folder)
        steps = [(patch, _step(release, patch, folder)) for patch in patches]
    return Applied(originals, steps)


def _step(release: Release, patch: Patch, folder: Path) -> Changes:
    for path in patch.adds:
        added = added_files.require(release, patch, path)
        if (folder / path).exists():
            raise Failure(
                f"{patch.name} adds {path}, which upstream or an earlier patch "
                "already has. Rename the file, or edit it in the diff instead."
            )
        sdist.place({path: File.read(added)}, folder)
    if not patch.edits:
        raise Failure(
            f"{patch.name} has no diff, which quilt refuses. "
            "Restore it, or take it out of the series."
        )
    options = ["--verbose", "--reject", "--whitespace=nowarn"]
    done = git.run(folder, "apply", *options, stdin=patch.diff)
    report = done.stderr.decode(errors="replace")
    if (problems := _problems(report)) or done.returncode:
        listed = "\n  ".join(problems or report.splitlines()[-2:])
        raise Failure(
            f"{patch.name} does not apply:\n  {listed}\n"
            "Restore the series, then make your change as commits: "
            "`make tree`, edit in vllm/, `make export`."
        )
    return {
        path: File.read(folder / path) if (folder / path).exists() else None
        for path in patch.adds + patch.edits
    }


def _problems(report: str) -> list[str]:
    """What git says of each hunk, with the file that it was speaking of."""
    problems, file = [], ""
    for line in report.splitlines():
        if found := re.match(
            r"Checking patch (.*)\.\.\.|Applying patch (.*) with", line
        ):
            file = found[1] or found[2]
        elif found := re.match(r"Rejected hunk (#\d+)", line):
            problems.append(f"{file}: hunk {found[1]} does not match")
        elif found := re.match(r"Hunk (#\d+) succeeded at \d+ \((offset.*)\)", line):
            problems.append(f"{file}: hunk {found[1]} matches only with {found[2]}")
        elif found := re.match(r"error: (.*): No such file", line):
            problems.append(f"{found[1]}: hunk #1 has no such file to change")
    return problems
