"""An overlay's lock files: ours, moved only as far as its dependencies demand.

Where one of our locks does not meet its wheel's requirements, the overlay has a file
of the same name. That file's `Follows` line is a hash of the lock that it came from.
"""

from collections.abc import Iterator
from pathlib import Path

from ..host import files, paths
from ..host.errors import Failure, say
from ..series.pin import Release
from . import lock_check, recipe, resolve
from .recipe import Recipe


def current(release: Release, planned: Recipe, ours: Path) -> Path:
    """The lock to install beside the planned wheel, written anew if need be."""
    if not _is_needed(release, planned, ours):
        return ours
    theirs = _theirs(release, ours)
    if not _follows(theirs, ours) or lock_check.unmet(
        release, theirs, planned.requirements
    ):
        _write(release, planned, ours, upgrade=False)
    return theirs


def update(release: Release, upgrade: bool) -> None:
    """Lock the CUDA image, and whatever else the overlay has a lock for."""
    for ours, device in _devices(release).items():
        theirs = _theirs(release, ours)
        if device != "cuda" and not theirs.exists():
            continue
        planned = recipe.plan(release, device)
        if _is_needed(release, planned, ours):
            _write(release, planned, ours, upgrade)
            continue
        say(f"{paths.shown(ours)} meets the overlay's dependencies.")
        if theirs.exists():
            say(f"{paths.shown(theirs)} is no longer used. Remove it.")


def problems(release: Release) -> Iterator[str]:
    """A line for each of the overlay's locks that an update of ours has outdated."""
    for ours in _devices(release):
        theirs = _theirs(release, ours)
        if theirs.exists() and not _follows(theirs, ours):
            yield (
                f"{paths.shown(theirs)}: our lock has changed since it was written. "
                "Run `make lock` with the same OVERLAY."
            )


def _devices(release: Release) -> dict[Path, str]:
    """Each of our locks for a wheel, with that wheel's device."""
    images = {release.image_lock(device): device for device in ("cpu", "cuda")}
    return images | {release.engine_lock: "cpu"}


def _theirs(release: Release, ours: Path) -> Path:
    return release.top_folder / ours.name


def _is_needed(release: Release, planned: Recipe, ours: Path) -> bool:
    return bool(
        release.overlay and lock_check.unmet(release, ours, planned.new_requirements)
    )


def _follows_line(ours: Path) -> str:
    return f"# Follows: {files.digest(files.read_typed(ours))}"


def _follows(theirs: Path, ours: Path) -> bool:
    return theirs.exists() and _follows_line(ours) in files.read_typed(theirs)


def _write(release: Release, planned: Recipe, ours: Path, upgrade: bool) -> None:
    theirs = _theirs(release, ours)
    if theirs.exists() and not files.read_typed(theirs).startswith(resolve.HEADER):
        raise Failure(
            f"{paths.shown(theirs)} was not written by `make lock`, which needs that "
            "name. Rename it, and state dependencies as `requires` in overlay.toml."
        )
    wanted = resolve.for_engine if ours == release.engine_lock else resolve.for_image
    earlier = [ours] if upgrade else [ours, theirs]
    preferred = [entry for lock in earlier for entry in resolve.entries(lock).values()]
    say(f"Locking {paths.shown(theirs)}")
    try:
        # A team's own packages may be on an extra index.
        pins = resolve.pins(
            wanted(release, planned.requirements),
            preferred,
            keep_extras=True,
            main_index_only=False,
            beside=planned,
        )
    except Failure as error:
        raise Failure(
            f"{error}\nCheck that pip's index has the overlay's dependencies, and that "
            "they agree with vLLM's."
        ) from None
    text = f"{resolve.HEADER}{_follows_line(ours)}\n{pins}"
    files.write(theirs, text.encode())
    say("Commit that file, so that every build gets these versions.")
