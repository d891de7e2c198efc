"""Upstream's source, read from the pinned sdist."""

import tarfile
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..host import files, paths
from . import download
from .pin import Release


@dataclass(frozen=True)
class File:
    data: bytes
    executable: bool = False

    @classmethod
    def read(cls, path: Path) -> "File":
        return cls(path.read_bytes(), bool(path.stat().st_mode & 0o100))

    @property
    def mode(self) -> int:
        return 0o755 if self.executable else 0o644


# New contents by path; None for a deleted file.
Changes = dict[str, File | None]


def read(
    release: Release, only: Collection[str] | None = None
) -> Iterator[tuple[str, File]]:
    """Each file of the sdist with its path, or `only` those that it has of these."""
    with tarfile.open(download.fetch(release.sdist)) as sdist:
        for member in sdist:
            path = member.name.partition("/")[2]
            wanted = not member.isdir() and (only is None or path in only)
            if wanted and (content := sdist.extractfile(member)):
                yield path, File(content.read(), bool(member.mode & 0o100))


def read_remembered(release: Release, only: Collection[str]) -> dict[str, File]:
    """As `read`, from a small copy of these files that the cache keeps.

    Going through the whole sdist would be almost half the time of `make wheel`.
    """
    download.fetch(release.sdist)  # The pin is verified on every use.
    key = files.digest(release.sdist.sha256, *sorted(only))
    excerpt = paths.CACHE / "excerpts" / f"{key}.zip"
    with (
        suppress(FileNotFoundError, zipfile.BadZipFile),
        zipfile.ZipFile(excerpt) as kept,
    ):
        return {
            entry.filename: File(kept.read(entry), is_executable(entry))
            for entry in kept.infolist()
        }
    found = dict(read(release, only))
    with files.replacing(excerpt) as partial, zipfile.ZipFile(partial, "w") as new:
        for path, file in found.items():
            entry = zipfile.ZipInfo(path)
            entry.external_attr = file.mode << 16
            new.writestr(entry, file.data)
    return found


def is_executable(entry: zipfile.ZipInfo) -> bool:
    """Whether the owner may execute a zip's member, by its Unix mode."""
    return bool(entry.external_attr >> 16 & 0o100)


def place(changes: Mapping[str, File | None], folder: Path) -> None:
    """Write the files below `folder`, and delete those that are None."""
    for path, file in changes.items():
        target = folder / path
        if file is None:
            target.unlink(missing_ok=True)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(file.data)
            target.chmod(file.mode)


def collect(wanted: Iterable[str], folder: Path) -> Changes:
    """The files at these paths below `folder`, with None for one that is not there."""
    return {
        path: File.read(folder / path) if (folder / path).is_file() else None
        for path in wanted
    }
