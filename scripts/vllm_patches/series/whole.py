"""What a build applies: our series, less what an overlay leaves out, then its own."""

from collections.abc import Collection
from functools import cache
from pathlib import Path

from ..host import paths
from ..host.errors import Failure, say
from . import needs, pin, series, subset
from .apply import Applied, apply, apply_more
from .overlay import Overlay
from .patch import Patch
from .pin import Release


def patches(release: Release) -> list[Patch]:
    """The patches in order, not yet applied."""
    without = left_out(release)
    ours = [patch for patch in series.load(release) if patch.name not in without]
    return ours + series.load_overlay(release)


def left_out(release: Release) -> list[str]:
    """The names of the release's patches that the overlay goes without."""
    return list(_left_out_by(release))


def _left_out_by(release: Release) -> dict[str, str]:
    """For each of those, the name in `without` that leaves it out.

    That is its own, or else comes from a patch that it names in `Goes-With:`.
    """
    if not release.overlay or not release.overlay.without:
        return {}
    found: dict[str, str] = {}
    for patch in series.load(release):
        if patch.name in release.overlay.without:
            found[patch.name] = patch.name
        elif gone := [name for name in patch.field("Goes-With") if name in found]:
            found[patch.name] = found[gone[0]]
    return found


def applied(release: Release, also_read: Collection[str] = ()) -> Applied:
    """The patches, applied exactly. Raises `Failure` if one does not apply."""
    theirs = series.load_overlay(release)
    touched = [path for patch in theirs for path in patch.edits + patch.adds]
    return apply_more(release, below_overlay(release, [*also_read, *touched]), theirs)


def below_overlay(release: Release, also_read: Collection[str] = ()) -> Applied:
    """Our patches that the overlay keeps, applied."""
    ours = apply(release, series.load(release), also_read)
    if not release.overlay or not release.overlay.without:
        return ours
    return subset.keep_only(ours, _kept(release, release.overlay, ours))


def _kept(release: Release, overlay: Overlay, ours: Applied) -> list[Patch]:
    """Raises `Failure` if the overlay leaves out a patch that another one needs."""
    needed = needs.of_series(ours)
    _check_names(release, overlay, list(needed))
    without = _left_out_by(release)
    kept = [patch for patch in needed if patch.name not in without]
    theirs = series.load_overlay(release)
    for omitted in (patch for patch in needed if patch not in kept):
        name = Path(without[omitted.name]).stem
        users = [p for p in kept if omitted in needs.with_all_needed([p], needed)]
        if users:
            listed = ", ".join(f'"{Path(patch.name).stem}"' for patch in users)
            raise Failure(
                f"{overlay.where(name)}: {name} is needed by {listed}.\n"
                "Leave those out too, or keep it. `make status` shows who needs whom."
            )
        for patch in theirs:
            edits_its_file = set(patch.edits) & set(omitted.adds) - _added_by(theirs)
            names_it = {omitted.name, *omitted.replaces} & set(patch.field("Needs"))
            if edits_its_file or names_it:
                raise Failure(
                    f"{overlay.where(name)}: {name} is needed by {patch.title}.\n"
                    "Keep it, or take that patch out of your series."
                )
    return kept


def _added_by(patches: list[Patch]) -> set[str]:
    return {path for patch in patches for path in patch.adds}


def _check_names(release: Release, overlay: Overlay, ours: list[Patch]) -> None:
    """Raise `Failure` for a name that no release has or had: one list serves them all.

    A patch that was merged into another is left out only with that one.
    """
    merged = {name: patch.name for patch in ours for name in patch.replaces}
    for name in overlay.without:
        stem = Path(name).stem
        if name in merged:
            if merged[name] not in overlay.without:
                survivor = Path(merged[name]).stem
                _say_once(
                    f"{overlay.where(stem)}: {stem} is now a part of {survivor}, which "
                    f'stays in. To leave out both, add "{survivor}".'
                )
        elif not _is_known(name):
            choices = ", ".join(Path(patch.name).stem for patch in ours)
            raise Failure(
                f"{overlay.where(stem)}: there is no patch {stem!r} to leave out. "
                f"Remove the name, or choose from {release.version}'s: {choices}."
            )


def _is_known(name: str) -> bool:
    return any((paths.PATCHES / v / name).is_file() for v in pin.versions()) or any(
        name in patch.replaces for each in pin.load_all() for patch in series.load(each)
    )


_say_once = cache(say)
