"""Each released revision's content, so that one version means one series.

The record is `patches/<version>/released.txt`.
"""

import re
from pathlib import Path

from ..host import files, paths
from ..host.errors import Failure, say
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
        files.write(_path(release), "\n".join([*_lines(release), line, ""]).encode())
        say(
            f"Recorded {release.version}+patched.{revision} in "
            f"{paths.shown(_path(release))}. Commit it, with its entry in CHANGELOG.md."
        )


def revision_of(release: Release, applied: Applied) -> int | None:
    """The last released revision, if this is its series."""
    recorded = _digests(release)
    last = max(recorded, default=0)
    return last if recorded.get(last) == applied.digest else None


def next_revision(release: Release) -> int:
    """The number that `make release` gives next."""
    return max(release.revision, max(_digests(release), default=0) + 1)


def _digests(release: Release) -> dict[int, str]:
    """The series digest of each released revision."""
    found: dict[int, str] = {}
    for number, line in enumerate(_lines(release), 1):
        if not (text := line.partition("#")[0].strip().lower()):
            continue
        where = f"{paths.shown(_path(release))}, line {number}"
        if not (entry := re.fullmatch(r"([0-9]+)\s+sha256:([0-9a-f]{64})", text)):
            raise Failure(f"{where}: write `<revision> sha256:<digest>`.")
        if found.setdefault(int(entry[1]), entry[2]) != entry[2]:
            raise Failure(
                f"{where}: revision {entry[1]} has two digests. Keep the released one."
            )
    return found


def _path(release: Release) -> Path:
    return release.folder / "released.txt"


def _lines(release: Release) -> list[str]:
    path = _path(release)
    return files.read_typed(path).splitlines() if path.exists() else [_HEADER]
