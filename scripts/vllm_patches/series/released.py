"""Each released revision's content, so that one version means one series.

The record is `patches/<version>/released.txt`.
"""

from pathlib import Path

from ..host import files, paths
from ..host.errors import say
from .apply import Applied
from .pin import Release

_HEADER = "# Written by `make release`: each released revision, and its series digest."


def record(series_of: list[tuple[Release, Applied]]) -> None:
    """Give each series that has changed its next revision, in its record."""
    recorded = [revision_of(release, applied) for release, applied in series_of]
    for (release, applied), revision in zip(series_of, recorded, strict=True):
        if revision:
            say(f"{release.version}+patched.{revision} is recorded already.")
            continue
        revision = next_revision(release)
        line = f"{revision} sha256:{applied.digest}"
        files.add_to_record(_path(release), _HEADER, line)
        say(
            f"Recorded {release.version}+patched.{revision} in "
            f"{paths.shown(_path(release))}. Commit it, with its entry in CHANGELOG.md."
        )


def revision_of(release: Release, applied: Applied) -> int | None:
    """The last released revision, if this is its series."""
    recorded = _digests(release)
    last = max(recorded, default=0)
    return last if recorded.get(last) == f"sha256:{applied.digest}" else None


def next_revision(release: Release) -> int:
    """The number that `make release` gives next."""
    return max(release.revision, max(_digests(release), default=0) + 1)


def _digests(release: Release) -> dict[int, str]:
    """The series digest of each released revision."""
    found = files.read_record(_path(release), "[0-9]+", "<revision>")
    return {int(revision): digest for revision, digest in found.items()}


def _path(release: Release) -> Path:
    return release.folder / "released.txt"
