"""Tries the series' commits on another base, away from the files in `vllm/`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..host import files, git, paths
from ..host.errors import Failure


@contextmanager
def scratch(commit: str, name: str = "first") -> Iterator[Path]:
    """A second checkout of `vllm/`'s repository, at `commit`."""
    try:
        with files.fresh_folder(paths.ROOT / ".cache" / f"scratch-{name}") as folder:
            options = ["--quiet", "--force", "--detach"]
            git.output(paths.TREE, "worktree", "add", *options, folder, commit)
            yield folder
    finally:
        git.run(paths.TREE, "worktree", "prune")


def pick(folder: Path, commit: str) -> list[str]:
    """Merge a commit into the index. On a conflict, undo that and name the files."""
    done = git.run(folder, "cherry-pick", "--no-commit", commit)
    if not done.returncode:
        return []
    conflicts = git.text(folder, "diff", "--name-only", "--diff-filter=U").splitlines()
    git.output(folder, "reset", "--quiet", "--hard")
    if not conflicts:
        raise Failure(f"git cherry-pick failed: {done.stderr.decode().strip()}")
    return conflicts
