"""`make refresh`: carries an overlay's patches over an update of ours."""

import shutil
from contextlib import suppress

from packaging.version import Version

from ..host import files, paths
from ..host.errors import Failure, say
from ..series import added_files, file_diffs, missing_names, pin, series, whole
from ..series.apply import apply_more
from ..series.overlay import Overlay
from ..series.patch import Patch
from ..series.pin import Release
from ..series.sdist import File
from . import carry, export, upstream_fix
from .lost_base import Files
from .moves import Moves


def refresh(release: Release) -> None:
    """Print a verdict for each patch, and rewrite the overlay if all of them merge."""
    if not (overlay := release.overlay):
        raise Failure("Name the overlay to carry over: make refresh OVERLAY=folder")
    old = _start_from_other_release(release, overlay)
    _merge(release, overlay, [_made_against(old)] if old else [])
    if old:
        theirs = whole.applied(release).of_overlay
        if names := missing_names.report(old, release, theirs):
            raise Failure(
                f"{paths.shown(release.top_folder)} is written, but is not finished.\n"
                f"{names}\nCorrect them with `make tree` and `make export`."
            )


def _merge(release: Release, overlay: Overlay, earlier: list[Files]) -> None:
    patches = series.load_overlay(release)
    touched = [path for patch in patches for path in patch.edits + patch.adds]
    ours = whole.below_overlay(release, touched)
    added = added_files.of_patches(release, patches)
    moves = Moves(
        ours.originals | ours.changes | {p: File.read(added[p]) for p in added}
    )
    with suppress(Failure):
        theirs = apply_more(release, ours, patches).of_overlay.changes.values()
        if all(moves.imports(file.data) == file.data for file in theirs if file):
            say(f"{overlay.label}'s patches apply exactly. There is nothing to merge.")
            return

    for patch in patches:
        _require_one_commit(patch)
    with files.exclusive("tree"):
        base = carry.begin(release, ours, {})
        width = max(len(patch.name) for patch in patches)
        carried = []
        for each in carry.try_out(
            release, patches, base, [*earlier, ours.originals], moves
        ):
            print(each.verdict.row(each.patch.name, width), flush=True)
            for doubt in each.doubts:
                say(f"  {doubt}")
            carried.append(each)
        finished = carry.rebase(base, carry.plan(base, carried))
    if not finished:
        onto = release.ours.title
        raise Failure(carry.how_to_go_on(carried, onto, release.top_folder))
    export.export(release.version, overlay)


def _require_one_commit(patch: Patch) -> None:
    """A merge gives one diff under one header, and would lose the others'."""
    edited = [file_diffs.source(diff, patch) for diff in file_diffs.of_patch(patch)]
    if len(set(edited)) < len(edited) or upstream_fix.COMMIT.search(patch.diff):
        raise Failure(
            f"{patch.title} holds several commits, and cannot be merged as one. Give "
            "each a file of its own, as `git mailsplit` does, and list those."
        )


def _start_from_other_release(release: Release, overlay: Overlay) -> Release | None:
    """Give a release that is new to the overlay a copy of the nearest one's patches.

    Returns that release, if it made a copy and we still have the release.
    """
    versions = pin.versions_in(overlay)
    if not versions or release.version in versions:
        return None
    older = [each for each in versions if Version(each) < Version(release.version)]
    nearest = older[-1] if older else versions[0]
    if release.top_folder.exists():
        raise Failure(
            f"{paths.shown(release.top_folder)} has no series. Write one, or move the "
            f"folder away to start from {nearest}'s patches."
        )
    locks = shutil.ignore_patterns("requirements-*.txt")
    shutil.copytree(overlay.folder / nearest, release.top_folder, ignore=locks)
    say(f"Copied {nearest}'s patches to {paths.shown(release.top_folder)}")
    with suppress(Failure):  # Without that release, the patches' own context serves.
        return pin.load(nearest, overlay)
    return None


def _made_against(old: Release) -> Files:
    """The files below the overlay's patches, in a release that it has them for."""
    with suppress(Failure):
        touched = [path for patch in series.load_overlay(old) for path in patch.edits]
        ours = whole.below_overlay(old, touched)
        return ours.originals | ours.changes
    return {}
