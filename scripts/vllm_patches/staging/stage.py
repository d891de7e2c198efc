"""`make stage`: one patch as a branch on upstream, ready for a pull request."""

import re
from pathlib import Path

from ..host import files, git, paths
from ..host.errors import Failure, say
from ..series import needs, series
from ..series.patch import Patch
from ..series.pin import Release
from ..tree import checkout, merge
from . import pull_request, staged_tests, upstream_style

_OWN_FIELDS = r"(?m)^(Upstream-Status|Test|Adds|Needs|Drop-When):.*\n?"


def stage(release: Release, name: str, onto: str) -> None:
    """Make the branch `stage/<patch>` on `onto`, and write its pull request's text."""
    patches = series.load(release)
    named = [patch for patch in patches if patch.name == series.file_name(name)]
    if not named:
        choices = ", ".join(Path(patch.name).stem for patch in patches)
        raise Failure(
            f"{release.version} has no patch {name!r}. Choose PATCH= from: {choices}."
        )
    (patch,) = named
    if (state := " ".join(patch.field("Upstream-Status"))).startswith("Inappropriate"):
        raise Failure(
            f"{patch.name} is not for upstream ({state}). Change its status first."
        )
    topic = Path(patch.name).stem
    branch = f"stage/{topic}"

    applied = checkout.make_tree(release, quiet=True)
    with files.exclusive("tree"):
        last = checkout.exported()
        base = git.resolve(paths.TREE, f"{onto or last.base}^{{commit}}")
        if base is None:
            raise Failure(
                f"vllm/ has no commit {onto!r}. Fetch it there, or omit ONTO=."
            )
        listed = git.text(
            paths.TREE, "rev-list", "--reverse", f"{last.base}..{last.head}"
        )
        commits = dict(zip(patches, listed.split(), strict=True))
        with merge.scratch(base) as folder:
            *needed, _ = _carry(folder, base, patch, commits, needs.of_series(applied))
            tests = staged_tests.place(patch, folder)
            upstream_style.tidy(folder, tests)
            git.output(folder, "add", "--force", tests)
            upstream_style.check(folder, base)
            git.output(folder, "commit", "--quiet", "--amend", "--no-edit")
            head = git.text(folder, "rev-parse", "HEAD")
            text = pull_request.text(folder, patch, needed, tests)
        _keep(branch, head)
    target = paths.DIST / f"{topic}.pull-request.md"
    if target.exists() and target.read_bytes() != text.encode():
        say(f"Kept {paths.shown(target)}, which differs. Remove it for a new one.")
    else:
        files.write(target, text.encode())

    if not onto and not checkout.has_history(release):
        say("Its base is the sdist. A pull request needs `make submodule` first.")
    print(f"Branch  {branch} in vllm/, with the patch for {release.version}")
    print(f"Needs   {', '.join(other.name for other in needed) or 'no other patch'}")
    print(f"Test    {staged_tests.command(tests)}")
    print(f"Text    {paths.shown(target)}")
    print(
        "Nothing was pushed or signed. Upstream requires that you review every line, "
        "run the test,\nsign off each commit yourself (`git -C vllm rebase --signoff "
        f"{base[:12]} {branch}`),\nand disclose any AI help in the pull request."
    )


def _carry(
    folder: Path,
    base: str,
    patch: Patch,
    commits: dict[Patch, str],
    needed: dict[Patch, set[Patch]],
) -> list[Patch]:
    """Commit the patch after those that it needs, and return them all in order."""
    order, wanted = list(commits), {patch}
    while True:
        for position in reversed(range(len(order))):
            if order[position] in wanted:
                wanted.update(needed[order[position]] & set(order[:position]))
        git.output(folder, "reset", "--quiet", "--hard", base)
        chosen = [each for each in order if each in wanted]
        for each in chosen:
            if conflicts := merge.pick(folder, commits[each]):
                break
            _commit(folder, each, required=each is patch)
        else:
            return chosen
        # Its context may come from an earlier patch to the same file.
        earlier = [
            other
            for other in order[: order.index(each)]
            if other not in wanted and set(other.edits) & set(conflicts)
        ]
        if not earlier:
            raise Failure(
                f"{each.name} conflicts there, in {', '.join(conflicts)}. Stage it "
                "without ONTO=, and rebase that branch."
            )
        wanted.add(earlier[-1])


def _commit(folder: Path, patch: Patch, *, required: bool) -> None:
    if git.text(folder, "diff", "--cached", "--name-only"):
        message = f"{patch.subject}\n\n{re.sub(_OWN_FIELDS, '', patch.body)}"
        git.output(
            folder, "commit", "--quiet", f"--author={patch.author}", "-m", message
        )
    elif required:
        raise Failure(
            f"Upstream already has {patch.name} there. Nothing is left to stage."
        )


def _keep(branch: str, head: str) -> None:
    """A branch from before may hold the user's sign-off or edits, so it never moves."""
    if not git.resolve(paths.TREE, f"refs/heads/{branch}"):
        git.output(paths.TREE, "branch", branch, head)
    elif not git.text(paths.TREE, "diff", "--name-only", branch, head, "--"):
        say(f"Kept the branch {branch}: same files. Delete it for a new one.")
    else:
        raise Failure(
            f"vllm/ already has a different branch {branch}. Rename it, or delete it "
            f"with `git -C vllm branch -D {branch}`."
        )
