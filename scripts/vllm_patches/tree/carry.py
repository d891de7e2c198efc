"""Carries patches that were made elsewhere onto the branch in `vllm/`, three-way."""

import shlex
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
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
from .moves import Moves

_BASE = "refs/vllm-patches/lost-base"


@dataclass(frozen=True)
class Carried:
    patch: Patch
    commit: str
    """The patch on the files that it was made against, ready to be picked."""
    verdict: Verdict
    doubts: list[str]


def try_out(
    release: Release,
    patches: list[Patch],
    onto: str,
    earlier: Sequence[Files],
    moves: Moves,
) -> Iterator[Carried]:
    """Each patch as a commit, and how it would merge. The branch is not changed.

    `earlier` holds versions of files that the patches may have been made against.
    """
    earlier, blob = list(earlier), partial(checkout.blob, paths.TREE)
    with merge.scratch(onto) as folder:
        for written in patches:
            patch = moves.patch(written, folder)
            today = sdist.collect(patch.edits, folder)
            base = lost_base.of_patch(patch, today, earlier, blob)
            changes = _result(release, base.patch, base.files, moves)
            earlier.insert(0, changes)  # The next patch was made on this one.
            made = commit(patch, base.files, changes)
            verdict = merge.judge(folder, patch, made)
            if base.doubts and not verdict.conflicts:
                verdict = Verdict("unsure", [])
            yield Carried(patch, made, verdict, base.doubts)


def begin(release: Release, below: Applied, records: dict[str, str]) -> str:
    """Empty `vllm/` of the series that is to be merged anew, and return its base.

    The branch is left off that base. So a failure, or giving up, leaves nothing that
    `make export` could take for a series without patches.
    """
    checkout.require_no_work()
    start = checkout.fill(release, below)
    apart = git.text(paths.TREE, "commit-tree", "-m", "Before a merge", "HEAD^{tree}")
    git.output(paths.TREE, "reset", "--soft", apart)
    replace(start, head=apart, refreshing=True, records=records).save(paths.TREE)
    return start.base


def commit(patch: Patch, base: dict[str, File], changes: Changes) -> str:
    """A commit of the changes, on a parent that has only the files of `base`."""
    root = checkout.root_commit(paths.TREE, _BASE, "Base\n", base.items())
    return checkout.commit_series(paths.TREE, root, Applied({}, [(patch, changes)]))


def plan(onto: str, carried: list[Carried]) -> list[str]:
    """The steps for `rebase`. The parts of a single patch become one commit."""
    steps = []
    as_one = len(carried) > 1 and len({each.patch.name for each in carried}) == 1
    if as_one:
        # If the first were skipped, the others would be folded into another patch.
        empty = Applied({}, [(carried[0].patch, {})])
        steps.append(f"pick {checkout.commit_series(paths.TREE, onto, empty)}")
    for each in carried:
        verb = "fixup" if as_one else "pick"
        steps.append(f"{verb} {each.commit} {each.patch.name}")
        steps += ["break"] if each.verdict.word == "unsure" else []
    return steps


def rebase(onto: str, steps: list[str]) -> bool:
    """Make the branch `onto` and these steps. False if git stops for the user."""
    with tempfile.NamedTemporaryFile("w") as todo:
        print(*steps, sep="\n", file=todo, flush=True)
        editor = f"sequence.editor=cp {shlex.quote(todo.name)}"
        options = ["--interactive", "--onto", onto, state.BRANCH, state.BRANCH]
        done = git.run(paths.TREE, "-c", editor, "rebase", *options)
    if done.returncode and not state.is_in_rebase():
        raise Failure(f"git rebase failed: {done.stderr.decode().strip()}")
    return not state.is_in_rebase()


def how_to_go_on(carried: list[Carried], onto: str, target: Path) -> str:
    """What to tell the user when `rebase` has stopped."""
    advice = merge.how_to_go_on(onto, target)
    if any(each.verdict.word == "unsure" for each in carried):
        advice += (
            "\n  If unsure:   it stops after that patch. Read `git -C vllm show`, and\n"
            "               amend or drop it (`git -C vllm reset --hard HEAD^`);\n"
            "               then `git -C vllm rebase --continue`"
        )
    return advice


def _result(
    release: Release, patch: Patch, base: dict[str, File], moves: Moves
) -> Changes:
    """What the patch makes of `base`."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sdist.place(base, folder)
        for path in patch.adds:
            added = added_files.read(added_files.require(release, patch, path))
            sdist.place({path: replace(added, data=moves.imports(added.data))}, folder)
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
