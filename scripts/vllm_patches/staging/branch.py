"""Makes the commits of a staged branch: each patch with its own tests and docs."""

from pathlib import Path

from ..host import git, paths, ruff
from ..host.errors import Failure, indented
from ..series import python_files, sdist, subset
from ..series.apply import Applied
from ..series.for_upstream import Extras
from ..series.patch import Patch
from ..tree import merge
from . import message

BUG_FIX_LIMIT = 250
"""Upstream's checklist wants a bug fix to have a smaller `size`."""


def alone(applied: Applied, chosen: list[Patch]) -> Applied:
    """Only the chosen patches, and the `__init__.py` of each package that they add to.

    Another patch may own that file, and upstream's ruff settings demand one.
    """
    alone = subset.keep_only(applied, chosen)
    for path, file in applied.changes.items():
        if path not in alone.changes and python_files.only_marks_package(path, file):
            package = path.removesuffix("__init__.py")
            for patch, step in alone.steps:
                if any(added.startswith(package) for added in patch.adds):
                    step[path] = file
                    break
    return alone


def add_commit(folder: Path, commit: str, extras: Extras) -> bool:
    """Commit a patch and its extras in `folder`. False if that has its edits already.

    Raises `Failure` for a conflict, or for what upstream's ruff settings reject.
    """
    patch = extras.patch
    if conflicts := merge.pick(folder, commit):
        raise Failure(
            f"{patch.name} conflicts there, in {', '.join(conflicts)}. Stage it "
            "without ONTO=, and rebase that branch."
        )
    if not git.text(folder, "diff", "--cached", "--name-only"):
        return False
    for path in extras.files:
        if (folder / path).exists():
            raise Failure(
                f"Upstream or an earlier commit already has {path}. "
                f"Rename it in {paths.shown(extras.folder)}."
            )
    sdist.place(extras.files, folder)
    if extras.files:
        git.output(folder, "add", "--force", "--", *extras.files)
    _check_style(folder, patch.name)
    author = [f"--author={patch.author}"] if patch.author else []
    text = f"{message.subject(patch)}\n\n{message.body(patch)}"
    git.output(folder, "commit", "--quiet", *author, "-m", text)
    return True


def _check_style(folder: Path, name: str) -> None:
    """Refuse the patch `name`, which is in the index, for findings that HEAD lacks.

    Our ruff may be newer than upstream's, and object to upstream's own lines.
    """
    changed = ["diff", "--cached", "--name-only", "--diff-filter=d", "--", "*.py"]
    lines = []
    for path in git.text(folder, *changed).splitlines():
        before = git.run(folder, "show", f"HEAD:{path}").stdout
        after = (folder / path).read_bytes()
        for command in (["check"], ["format", "--check"]):
            args = [*command, "--force-exclude"]
            lines += [
                f"{path}:{each.row}:{each.column}: {each.code} {each.message}"
                for each in ruff.new_findings(folder, args, path, before, after)
            ]
    if lines:
        raise Failure(
            f"Upstream's ruff settings reject {name}:\n{indented(lines)}"
            "Correct the patch or its test, and stage it again."
        )


def size(folder: Path, base: str, head: str) -> int:
    """The lines that the branch adds or removes, outside `tests/` and `docs/`."""
    rows = git.text(folder, "diff", "--numstat", base, head, "--", ":!tests", ":!docs")
    counts = (count for row in rows.splitlines() for count in row.split("\t")[:2])
    return sum(int(count) for count in counts if count != "-")  # That is a binary file.


def keep(branch: str, head: str) -> bool:
    """Make the branch in `vllm/`. False if it is there already, with the same files.

    One from before may hold the user's sign-off or edits, so it never moves.
    """
    if not git.resolve(paths.TREE, f"refs/heads/{branch}"):
        git.output(paths.TREE, "branch", branch, head)
        return True
    if git.text(paths.TREE, "diff", "--name-only", branch, head, "--"):
        raise Failure(
            f"vllm/ already has a different branch {branch}. Rename it, or delete it "
            f"with `git -C vllm branch -D {branch}`."
        )
    return False
