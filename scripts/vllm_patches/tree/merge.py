"""Tries the series' commits on another base, away from the files in `vllm/`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..host import files, git, paths
from ..host.errors import Failure
from ..series.patch import Patch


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


def needs(patch: Patch, earlier: list[Patch]) -> list[Patch]:
    """The earlier patches whose files it imports, or that its `Needs:` lines name."""
    code = b"\n".join(re.findall(rb"(?m)^\+(.*)", patch.diff)).decode(errors="replace")
    imported = _imports(code, "")
    for path in patch.adds:
        text = (paths.ADDED_FILES / path).read_text(errors="replace")
        imported |= _imports(text, ".".join(Path(path).parent.parts))
    return [
        other
        for other in earlier
        if other.name in patch.field("Needs")
        or imported & set(map(_module, other.adds))
    ]


def _module(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _imports(code: str, package: str) -> set[str]:
    """What may be a module. `code` is lines of a diff, which need not parse."""
    found = set(re.findall(r"import (vllm[\w.]*)", code))
    for module, names in re.findall(r"from ([\w.]+) import (\([^)]*|.*)", code):
        module = (package + module).rstrip(".") if module[0] == "." else module
        found |= {module, *(f"{module}.{name}" for name in re.findall(r"\w+", names))}
    return found
