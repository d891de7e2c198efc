"""The rules for a release's `for-upstream/` folder."""

from collections.abc import Iterator

from ..host import paths
from ..host.errors import Failure
from ..series import added_files, for_upstream, pin, sdist, series
from ..series.for_upstream import Extras
from ..series.pin import Release


def problems() -> Iterator[str]:
    """One line for each broken rule, in any release that has the folder."""
    for release in pin.load_all():
        if any(added_files.stored_in(for_upstream.root(release))):
            yield from _release_problems(release)


def unused() -> Iterator[str]:
    """One line for each entry that belongs to no patch.

    It breaks no rule: dropping a patch leaves its folder, as export never touches that.
    """
    for release in pin.load_all():
        owned = {for_upstream.folder(release, patch) for patch in series.load(release)}
        for entry in sorted({*for_upstream.root(release).glob("*")} - owned):
            if entry.is_file() or any(added_files.stored_in(entry)):
                yield (
                    f"{paths.shown(entry)}: not the folder of a patch in the series. "
                    "Name it after one, without .patch, or remove it."
                )


def _release_problems(release: Release) -> Iterator[str]:
    loaded = []
    for patch in series.load(release):
        try:
            loaded.append(for_upstream.load(release, patch))
        except Failure as malformed:
            yield str(malformed)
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
