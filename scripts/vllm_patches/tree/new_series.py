"""The new release's folder, which waits in the git folder until a bump is finished."""

import shutil
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from ..host import files, git, paths
from ..host.errors import Failure, say
from ..series import for_upstream, pin, series
from ..series.pin import Release
from . import contents, port_base, state
from .state import State


def prepare(old: Release, new: Release, base: str) -> None:
    """Leave what `finish` needs. The old locks seed `make lock`."""
    folder = state.bump_folder()
    shutil.rmtree(folder, ignore_errors=True)
    files.write(folder / new.version / "release.toml", pin.render(new).encode())
    for lock in old.folder.glob("requirements-*.txt"):
        shutil.copy(lock, folder / new.version)
    if record := port_base.record(old):
        files.write(port_base.record_path(old, folder / new.version), record.encode())
    files.write(folder / "target", f"{new.version} {base}".encode())


def target(head: str) -> tuple[str, str] | None:
    """The release and the commit that `make bump` has moved the branch onto."""
    if not (record := state.bump_folder() / "target").exists():
        return None
    version, base = record.read_text().split()
    return (version, base) if git.is_ancestor(paths.TREE, base, head) else None


def finish(last: State, version: str, base: str, head: str) -> State:
    """Write the new release's folder, all at once. Returns the state after that."""
    waiting = state.bump_folder()
    if (folder := waiting / version).exists():
        old, new = pin.load(last.release), paths.PATCHES / version
        if any(path.name != old.own_files.name for path in new.glob("*")):
            raise Failure(
                f"patches/{version} has appeared since the bump. Move away all but "
                "its files/ folder."
            )
        order, stored = contents.of_commits(old, replace(last, base=base), head)
        for stale in folder.glob("*.patch"):
            stale.unlink()
        shutil.rmtree(folder / old.own_files.name, ignore_errors=True)
        # What would lie in the old release's folder lies in the new one.
        for path, named in stored.items():
            owner, _, below = path.partition("/")
            file = contents.required(path, named)
            if owner == old.version:
                files.write(folder / below, file.data, file.mode)
        files.write(folder / "series", series.render(old, order))
        if Version(version) > Version(old.version):  # Only the newest goes upstream.
            _copy_for_upstream(old, order, folder)
        if new.exists():  # With the user's variants of shared files.
            shutil.copytree(new, folder, dirs_exist_ok=True)
            shutil.rmtree(new)
        shutil.move(folder, new)
        say(f"Wrote patches/{version}")
    shared = {
        path: mark
        for path, mark in last.stored.items()
        if not path.startswith(f"{last.release}/")
    }
    started = State(version, base, base, shared)
    git.output(paths.TREE, "update-ref", state.BASE, base)
    started.save(paths.TREE)
    shutil.rmtree(waiting)
    return started


def _copy_for_upstream(old: Release, order: list[str], folder: Path) -> None:
    for extras in (for_upstream.root(old) / Path(name).stem for name in order):
        if extras.exists():
            copy = folder / extras.relative_to(old.folder)
            shutil.copytree(extras, copy, dirs_exist_ok=True)
