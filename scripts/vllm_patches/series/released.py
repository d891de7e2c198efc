"""Each released revision's content, so that one version means one series.

The record is `patches/<version>/released.txt`.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from ..host import files, paths
from ..host.errors import Failure, say
from .apply import Applied
from .pin import Release

_HEADER = "# Written by `make release`: each released revision, and its series digest."


def record(series_of: list[tuple[Release, Applied]]) -> None:
    """Add each release's revision to its record. A recorded one is never replaced."""
    for release, applied in series_of:
        if problem := next(problems(release, applied), None):
            raise Failure(problem)
    for release, applied in series_of:
        version = release.patched_version
        if release.revision in digests(release):
            say(f"{version} is recorded already.")
            continue
        line = f"{release.revision} sha256:{applied.digest}"
        files.write(_path(release), "\n".join([*_lines(release), line, ""]).encode())
        say(f"Recorded {version} in {paths.shown(_path(release))}. Commit that file.")


def problems(release: Release, applied: Applied) -> Iterator[str]:
    """A message if the pin's revision was released with another content."""
    recorded = digests(release)
    if recorded.get(release.revision, applied.digest) != applied.digest:
        yield (
            f"{paths.shown(release.folder / 'release.toml')}: a patch or an added "
            f"file has changed since {release.patched_version} was "
            f"released. Set revision = {max(recorded) + 1}, and list the change in "
            "CHANGELOG.md."
        )


def digests(release: Release) -> dict[int, str]:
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
