"""What `vllm/` and the series held when they last agreed.

`make tree` and `make export` compare against this to tell which side has new work.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..host import files, git, paths
from ..host.errors import Failure, indented
from ..series.pin import Release
from ..series.sdist import File

BRANCH = "patched"
BASE = "refs/tags/upstream"
OURS = "refs/tags/distribution"
"""Under an overlay, the last of our commits."""
NAME_FIELD = "Patch-Name"


@dataclass(frozen=True)
class State:
    release: str
    base: str
    """The commit below the series that is edited: upstream's, or the last of ours."""
    head: str
    stored: dict[str, str | None]
    """The fingerprint of each file of the series, by its `stored_name`."""
    overlay: str = ""
    """The folder of the overlay whose series is edited, if it is not ours."""
    refreshing: bool = False
    """Whether a refresh or a port has begun. `head` then stands for no stored file."""
    records: dict[str, str] = field(default_factory=dict)
    """What the export that ends a port also writes, by `stored_name`."""

    def save(self, tree: Path) -> None:
        files.write(_record(tree), json.dumps(asdict(self), indent=1).encode())


def load() -> State | None:
    """None if `vllm/` is absent, empty, or as `git submodule update` left it."""
    tree = paths.TREE
    if not tree.exists() or not any(tree.iterdir()):
        return None
    if not (tree / ".git").exists() or not _record(tree).exists():
        if _is_fresh_submodule(tree):
            return None
        raise Failure("vllm/ was not made by `make tree`. Move it out of the way.")
    return State(**json.loads(_record(tree).read_text()))


def _is_fresh_submodule(tree: Path) -> bool:
    link = git.gitlink(paths.ROOT)
    at_link = link is not None and link == git.resolve(tree, "HEAD")
    claimed = git.resolve(tree, f"refs/heads/{BRANCH}")
    return at_link and not claimed and not git.text(tree, "status", "--porcelain")


def history_ref(release: Release) -> str:
    """Upstream's own commit for a pin, once `make submodule` has checked it."""
    return f"refs/vllm-patches/history/{release.sdist.sha256}"


def bump_folder(tree: Path = paths.TREE) -> Path:
    """Where `make bump` leaves a new release's pin for `make export`."""
    return git_dir(tree) / "vllm-patches-bump"


def stored_name(path: Path) -> str:
    """A stored file's path from `patches/`, or the whole path of an overlay's."""
    is_ours = path.is_relative_to(paths.PATCHES)
    return str(path.relative_to(paths.PATCHES) if is_ours else path)


def shown(name: str) -> str:
    """The file of that `stored_name`, as a user in the checkout would type it."""
    return paths.shown(paths.PATCHES / name)


def fingerprint(file: File | None) -> str | None:
    """A digest of the file's bytes and mode. None for no file."""
    return files.digest(file.data, oct(file.mode)) if file else None


def on_disk(path: str) -> str | None:
    """The fingerprint of the file of that `stored_name`."""
    stored = paths.PATCHES / path
    return fingerprint(File.read(stored) if stored.exists() else None)


def is_in_rebase() -> bool:
    """Whether git waits for the user in `vllm/`, in a rebase or a merge."""
    markers = ("rebase-merge", "rebase-apply", "MERGE_HEAD", "CHERRY_PICK_HEAD")
    return any((git_dir(paths.TREE) / marker).exists() for marker in markers)


def require_committed() -> None:
    """Refuse a tree with work that is in no commit."""
    tree = paths.TREE
    if is_in_rebase():
        raise Failure("vllm/ is in a rebase or merge. Finish or abort it first.")
    if status := git.output(tree, "status", "--porcelain").decode().splitlines():
        raise Failure(
            "vllm/ has uncommitted changes:\n"
            + indented(status[:10])
            + "Commit them and run `make export`, or set them aside with "
            "`git -C vllm stash -u`."
        )


def git_dir(tree: Path) -> Path:
    return Path(git.text(tree, "rev-parse", "--absolute-git-dir"))


def _record(tree: Path) -> Path:
    return git_dir(tree) / "vllm-patches.json"
