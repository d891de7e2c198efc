"""Tries the series' commits on another base, away from the files in `vllm/`."""

import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..host import files, git, paths
from ..host.errors import Failure
from ..series.patch import Patch
from . import imports, state

_MARKS = rb"(?m)^(<{7} .*|(\|{7} (.*\n)+?)?={7}\r?|>{7} .*)\n"
"""A conflict's marks, and the base's lines between its two sides."""


@contextmanager
def scratch(commit: str) -> Iterator[Path]:
    """A second checkout of `vllm/`'s repository, at `commit`."""
    try:
        with files.fresh_folder(paths.ROOT / ".cache" / "scratch") as folder:
            options = ["--quiet", "--force", "--detach"]
            git.output(paths.TREE, "worktree", "add", *options, folder, commit)
            yield folder
    finally:
        git.run(paths.TREE, "worktree", "prune")


def resolve_imports_in(tree: Path) -> None:
    """Make git resolve conflicts between imports, also in a rebase that a user runs.

    The others show their base, without which one cannot tell which side changed what.
    """
    scripts = f"PYTHONPATH={shlex.quote(str(paths.ROOT / 'scripts'))}"
    resolve = f"{scripts} {shlex.quote(sys.executable)} -PWignore -m {imports.__name__}"
    driver = (
        "git merge-file -p %A %O %B >/dev/null || "
        f"{resolve.replace('%', '%%')} %A %O %B; "
        "git merge-file --diff3 -L HEAD -L base -L patch %A %O %B"
    )
    git.output(tree, "config", "merge.imports.driver", driver)
    files.write(state.git_dir(tree) / "info" / "attributes", b"*.py merge=imports\n")


def pick(folder: Path, commit: str) -> list[str]:
    """Merge a commit into the index. On a conflict, undo that and name the files."""
    if conflicts := _merge(folder, commit):
        git.output(folder, "reset", "--quiet", "--hard")
    return conflicts


def _merge(folder: Path, commit: str) -> list[str]:
    done = git.run(folder, "cherry-pick", "--no-commit", commit)
    conflicts = git.text(folder, "diff", "--name-only", "--diff-filter=U").splitlines()
    if done.returncode and not conflicts:
        raise Failure(f"git cherry-pick failed: {done.stderr.decode().strip()}")
    return conflicts


@dataclass(frozen=True)
class Verdict:
    word: str
    """`clean`, `merged`, `conflict`, `obsolete` or, for a lost base, `unsure`."""
    conflicts: list[str]

    def row(self, name: str, width: int) -> str:
        """A line of the table of verdicts."""
        is_obsolete = self.word == "obsolete"
        detail = (
            "its edits are there already" if is_obsolete else ", ".join(self.conflicts)
        )
        return f"{name:{width}}  {self.word:8}  {detail}".rstrip()


def judge(folder: Path, patch: Patch, commit: str) -> Verdict:
    """How the patch's commit merges in a scratch checkout, which then includes it.

    Both sides of a conflict are kept, so that later patches find this one's lines, and
    conflict only for reasons of their own.
    """
    as_it_is = not git.run(folder, "apply", "--check", stdin=patch.diff).returncode
    if conflicts := _merge(folder, commit):
        for path in conflicts:
            if (file := folder / path).is_file():
                file.write_bytes(re.sub(_MARKS, b"", file.read_bytes()))
        git.output(folder, "add", "--update")
        word = "conflict"
    else:
        changed = git.text(folder, "diff", "--cached", "--name-only").splitlines()
        if not changed or (patch.edits and set(changed) <= set(patch.adds)):
            word = "obsolete"
        else:
            word = "clean" if as_it_is or not patch.edits else "merged"
    git.output(folder, "commit", "--quiet", "--allow-empty", "-m", patch.name)
    return Verdict(word, conflicts)


def how_to_go_on(onto: str, target: Path) -> str:
    """What to tell the user when a rebase in `vllm/` has stopped."""
    return (
        f"vllm/ is in a rebase onto {onto}, at the first patch that needs you.\n"
        "  A conflict:  edit the files, `git -C vllm add -u`, "
        "`git -C vllm rebase --continue`\n"
        "  To drop it:  git -C vllm rebase --skip\n"
        f"  At the end:  `make export` writes {paths.shown(target)}\n"
        "  To give up:  git -C vllm rebase --abort"
    )
