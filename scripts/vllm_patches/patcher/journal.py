"""The steps that write a set of changes, and whether the folders allow them."""

import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..host.errors import Failure, indented
from .installed import INIT, Changes, File, Folder, read


@dataclass(frozen=True)
class Journal:
    """A file's copies in the work folder are named by its index in its list."""

    old: list[str]
    new: list[str]
    made: dict[str, int]
    """The modes of the folders to make, parents first."""
    emptied: dict[str, int]
    """The same for the folders that go if nothing is left in them."""


def plan(site: Path, changes: Changes) -> Journal:
    """The steps for all but `INIT`. What moves out first moves in last."""
    paths = [path for path in changes if path != INIT]
    old = [path for path in paths if is_file(site / path)]
    new = [path for path in reversed(paths) if isinstance(changes[path], File)]
    kept = {path for path in paths if isinstance(changes[path], Folder)}
    kept.update(folder for path in new for folder in _parents(path))
    gone = {*paths, *(folder for path in old for folder in _parents(path))} - kept
    usual = read(site / "vllm")
    assert usual
    made = {
        path: (changes.get(path) or usual).mode
        for path in sorted(kept)
        if not (site / path).is_dir()
    }
    emptied = {
        path: folder.mode
        for path in sorted(gone - set(old))
        if isinstance(folder := read(site / path), Folder)
    }
    return Journal(old, new, made, emptied)


def check_folders(site: Path, journal: Journal) -> None:
    """Raise `Failure` for a folder that belongs to something else, or is read-only."""
    below = {folder for p in journal.old + journal.new for folder in _parents(p)}
    if links := [str(site / f) for f in sorted(below) if (site / f).is_symlink()]:
        raise Failure(
            "These folders are symlinks, and others may share what they lead to:\n"
            + indented(links, 5)
            + "Nothing was changed. Replace each with a copy, or reinstall vLLM."
        )
    written = {site} | {
        next(filter(Path.is_dir, (site / path).parents))
        for path in [INIT, *journal.old, *journal.new]
    }
    if closed := [str(f) for f in sorted(written) if not os.access(f, os.W_OK)]:
        raise Failure(
            "These folders are read-only:\n"
            + indented(closed, 5)
            + "Nothing was changed. Run this as their owner: in a Dockerfile, after "
            "`USER root`."
        )


def is_file(path: Path) -> bool:
    """Whether it is a file, or any symlink."""
    return path.is_symlink() or path.is_file()


def _parents(path: str) -> list[str]:
    return [str(parent) for parent in PurePosixPath(path).parents[:-1]]
