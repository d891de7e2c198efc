"""Applies a series exactly: no fuzz, no offset, nothing skipped."""

import re
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..host import files, git
from ..host.errors import Failure
from . import added_files, file_diffs, sdist
from .patch import Patch
from .pin import Release
from .sdist import Changes, File

_NO_CONTENT = re.compile(rb"(?m)^(Only in \S+: \S+|Binary files .* differ)$")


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
    def of_overlay(self) -> "Applied":
        """Only the overlay's steps. Its originals are the files as ours leave them."""
        ours = Applied({}, [step for step in self.steps if not step[0].owner])
        below = {p: f for p, f in (self.originals | ours.changes).items() if f}
        return Applied(below, self.steps[len(ours.steps) :])

    @property
    def digest(self) -> str:
        """A hash of each patch and the files that it adds, in order."""
        parts: list[bytes | str] = []
        for patch, step in self.steps:
            parts += [patch.title, patch.render()]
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
    return apply_more(release, Applied(originals, []), patches)


def apply_more(release: Release, applied: Applied, patches: list[Patch]) -> Applied:
    """`applied` and then the patches. Its `originals` must cover what they touch."""
    if not patches:
        return applied
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sdist.place(applied.originals | applied.changes, folder)
        steps = [(patch, _step(release, patch, folder)) for patch in patches]
    return Applied(applied.originals, applied.steps + steps)


def exact_result(patch: Patch, before: Mapping[str, File | None]) -> Changes | None:
    """What the patch's diff makes of these files, or None if it is not exact."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sdist.place(before, folder)
        return (
            None if _apply_diff(patch, folder) else sdist.collect(patch.edits, folder)
        )


def _step(release: Release, patch: Patch, folder: Path) -> Changes:
    for path in patch.adds:
        added = added_files.require(release, patch, path)
        if (folder / path).exists():
            raise Failure(
                f"{patch.title} adds {path}, which upstream or an earlier patch "
                "already has. Rename the file, or edit it in a patch's diff instead."
            )
        sdist.place({path: added_files.read(added)}, folder)
    if patch.owner and (lost := _NO_CONTENT.search(patch.header + patch.diff)):
        raise Failure(
            f"{patch.title} says `{lost[0].decode(errors='replace')}`, and does not "
            "hold that file. Put it under files/ if it is needed, and take it out of "
            "the patch."
        )
    if not patch.edits and not (patch.owner and patch.adds):
        raise Failure(
            f"{patch.title} has no diff, which quilt refuses. "
            "Restore it, or take it out of the series."
        )
    if problems := _apply_diff(patch, folder):
        listed = "\n  ".join(problems)
        raise Failure(f"{patch.title} does not apply:\n  {listed}\n{_remedy(patch)}")
    return sdist.collect(patch.adds + patch.edits, folder)


def _apply_diff(patch: Patch, folder: Path) -> list[str]:
    """Apply the diff in `folder`. Returns a line for each hunk that was not exact."""
    if not patch.edits:
        return []
    options = ["--verbose", "--reject", "--whitespace=nowarn"]
    done = git.run(folder, "apply", *options, stdin=patch.diff)
    report = done.stderr.decode(errors="replace")
    problems = _problems(report)
    if done.returncode:
        return problems or report.splitlines()[-2:]
    return problems or _joined_lines(patch, folder)


def _joined_lines(patch: Patch, folder: Path) -> list[str]:
    """A line for each hunk that must end its file, and was applied in the middle.

    git lets a last line without a newline match there, and joins the next line to it.
    """
    if b"\n\\ " not in patch.diff:
        return []
    last = {file_diffs.named(d)[-1]: d for d in file_diffs.of_patch(patch) if d}
    return [
        f"{path}: hunk #{len(diff)} is for the file's end, and more lines follow"
        for path, diff in last.items()
        if file_diffs.ends_file(diff[-1])
        and (folder / path).is_file()
        and not (folder / path)
        .read_bytes()
        .endswith(b"".join(file_diffs.after(diff[-1])))
    ]


def _remedy(patch: Patch) -> str:
    if not patch.owner:
        return (
            "Restore the series, then make your change as commits: "
            "`make tree`, edit in vllm/, `make export`."
        )
    return "Run `make refresh` with the same OVERLAY, which merges it three-way."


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
