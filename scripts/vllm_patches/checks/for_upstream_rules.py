"""The rules for the `for-upstream/` folders."""

from collections.abc import Iterator

from ..host import paths
from ..host.errors import Failure
from ..series import added_files, for_upstream, pin, sdist, series
from ..series.for_upstream import Extras
from ..series.pin import Release


def problems() -> Iterator[str]:
    """One line for each broken rule, however many releases share the folder."""
    found = (line for release in pin.load_all() for line in _release_problems(release))
    yield from dict.fromkeys(found)


def unused() -> Iterator[str]:
    """One line for each entry that belongs to no patch.

    It breaks no rule: dropping a patch leaves its folder, as export never touches that.
    """
    releases = pin.load_all()
    owned = {
        for_upstream.folder(release, patch)
        for release in releases
        for patch in series.load(release)
    }
    for root in [for_upstream.SHARED, *map(for_upstream.root, releases)]:
        for entry in sorted({*root.glob("*")} - owned):
            if entry.is_file() or any(added_files.stored_in(entry)):
                yield (
                    f"{paths.shown(entry)}: not the folder of a patch that goes "
                    "upstream. Name it after one, without .patch, or remove it."
                )


def _release_problems(release: Release) -> Iterator[str]:
    loaded = []
    for patch in series.load(release):
        try:
            loaded.append(for_upstream.load(release, patch))
        except Failure as malformed:
            yield str(malformed)
    if any(extras.files for extras in loaded):
        yield from _taken_paths(release, loaded)


def _taken_paths(release: Release, loaded: list[Extras]) -> Iterator[str]:
    """A line for each file whose path upstream or another patch already has."""
    wanted = {path for extras in loaded for path in extras.files}
    owners = dict.fromkeys(sdist.read_remembered(release, wanted), "upstream")
    for extras in loaded:
        patch = extras.patch
        owners = dict.fromkeys(patch.adds + patch.edits, patch.name) | owners
        for path in extras.files:
            if path in owners:
                yield (
                    f"{paths.shown(extras.folder / path)}: {owners[path]} already has "
                    "this file. Rename it."
                )
            owners.setdefault(path, patch.name)
