"""Makes the commits of a staged branch: each patch with its own tests and docs."""

from pathlib import Path

from ..host import git, paths
from ..host.errors import Failure
from ..series import sdist
from ..series.for_upstream import Extras
from ..tree import merge
from . import message, upstream_style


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
    upstream_style.check(folder, patch.name)
    author = [f"--author={patch.author}"] if patch.author else []
    text = f"{message.subject(patch)}\n\n{message.body(patch)}"
    git.output(folder, "commit", "--quiet", *author, "-m", text)
    return True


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
