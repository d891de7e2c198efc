"""Carries patches that were made elsewhere onto the branch in `vllm/`, three-way."""

import shlex
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..host import git, paths
from ..host.errors import Failure
from ..series import added_files, sdist
from ..series.apply import Applied
from ..series.patch import Patch
from ..series.pin import Release
from ..series.sdist import Changes, File
from . import checkout, lost_base, merge, state
from .lost_base import Files
from .merge import Verdict

_BASE = "refs/vllm-patches/lost-base"


@dataclass(frozen=True)
class Carried:
    patch: Patch
    commit: str
    """The patch on the files that it was made against, ready to be picked."""
    verdict: Verdict
    doubts: list[str]


def try_out(
    release: Release, patches: list[Patch], onto: str, earlier: Sequence[Files] = ()
) -> Iterator[Carried]:
    """Each patch as a commit, and how it would merge. The branch is not changed.

    `earlier` holds versions of files that the patches may have been made against.
    """
    earlier = list(earlier)
    with merge.scratch(onto) as folder:
        for patch in patches:
            today = sdist.collect(patch.edits, folder)
            base = lost_base.of_patch(patch, today, earlier, _blob)
            changes = _result(release, patch, base)
            earlier.insert(0, changes)  # The next patch was made on this one.
            root = checkout.root_commit(paths.TREE, _BASE, "Base\n", base.items())
            step = Applied({}, [(patch, changes)])
            commit = checkout.commit_series(paths.TREE, root, step)
            doubts = list(lost_base.doubts(patch, base))
            yield Carried(patch, commit, merge.judge(folder, patch, commit), doubts)


def rebase(onto: str, carried: list[Carried], *, as_one: bool = False) -> bool:
    """Make the branch `onto` and these commits. False if git stops for the user.

    `as_one` folds them into the first. Giving up restores the branch.
    """
    verbs = ["pick", *["fixup" if as_one else "pick"] * (len(carried) - 1)]
    with tempfile.NamedTemporaryFile("w") as plan:
        for verb, each in zip(verbs, carried, strict=True):
            print(verb, each.commit, each.patch.name, file=plan, flush=True)
        editor = f"sequence.editor=cp {shlex.quote(plan.name)}"
        options = ["--interactive", "--onto", onto, state.BRANCH, state.BRANCH]
        done = git.run(paths.TREE, "-c", editor, "rebase", *options)
    if done.returncode and not state.is_in_rebase():
        raise Failure(f"git rebase failed: {done.stderr.decode().strip()}")
    return not done.returncode


def _blob(name: str) -> File | None:
    done = git.run(paths.TREE, "cat-file", "blob", name)
    return None if done.returncode else File(done.stdout)


def _result(release: Release, patch: Patch, base: dict[str, File]) -> Changes:
    """What the patch makes of `base`, wherever in the files its hunks fit."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sdist.place(base, folder)
        for path in patch.adds:
            added = added_files.read(added_files.require(release, patch, path))
            sdist.place({path: added}, folder)
        # A hunk that was at its file's start or end need not be there any more.
        options = ["--unidiff-zero", "--whitespace=nowarn", "--allow-empty"]
        done = git.run(folder, "apply", *options, stdin=patch.diff)
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().splitlines()[-1]
            raise Failure(
                f"{patch.title} cannot be merged: {cause.removeprefix('error: ')}.\n"
                "Take that file's part out of the patch, and make that change as a "
                "commit in vllm/."
            )
        return sdist.collect(patch.adds + patch.edits, folder)
