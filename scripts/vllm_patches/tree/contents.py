"""The stored files, ours or an overlay's, that the commits in `vllm/` stand for."""

from contextlib import suppress

from ..host import paths
from ..host.errors import Failure
from ..series import added_files, series
from ..series.patch import Patch
from ..series.pin import Release
from ..series.sdist import File
from . import commits, state
from .state import State

Contents = dict[str, File | None]
"""Files by their `stored_name`. None for one that is named and is nowhere."""


def of_commits(release: Release, last: State, head: str) -> tuple[list[str], Contents]:
    """The patches' order, and the files that the commits up to `head` stand for."""
    owner = release.overlay.label if release.overlay else ""
    known = _stored_patches(release)
    patches, added = commits.read(paths.TREE, last.base, head, known, owner)
    contents: Contents = {}
    for path in (path for patch in patches for path in patch.adds):
        stored = added_files.find(release, path)
        # One that was deleted under patches/ is still known by where it lay.
        places = map(state.stored_name, added_files.places(release, path))
        former = next((name for name in places if name in last.stored), None)
        place = stored or added_files.place_for_new(release, path)
        name = former if former and not stored else state.stored_name(place)
        contents[name] = added.get(path)
        if stored and contents[name] in (None, added_files.read(stored)):
            contents[name] = File.read(stored)
    patches = [patch for patch in patches if patch.name != series.LOOSE_FILES]
    for patch in patches:
        contents[state.stored_name(release.top_folder / patch.name)] = _as_file(patch)
    return [patch.name for patch in patches], contents


def required(path: str, file: File | None) -> File:
    """The file. Raises `Failure` for one that is named and is nowhere."""
    if file is None:
        raise Failure(
            "A commit's `Adds:` line names a file that is neither in that commit nor "
            f"at {state.shown(path)}. Add the file to the commit, or remove the line."
        )
    return file


def _as_file(patch: Patch) -> File:
    """The patch's file, with what it has kept of a team's own."""
    if patch.file:
        return File.read(patch.file)
    return File(patch.header + patch.diff if patch.header else patch.render())


def _stored_patches(release: Release) -> list[Patch]:
    """The series as it is stored, or nothing if that is damaged.

    They only lend their names, so a damaged series does not stop an export.
    """
    with suppress(Failure):
        return series.load_overlay(release) if release.overlay else series.load(release)
    return []
