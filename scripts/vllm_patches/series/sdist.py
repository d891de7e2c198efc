"""Upstream's source, read from the pinned sdist."""

import tarfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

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
    with tarfile.open(download.fetch(release.sdist)) as sdist:
        for member in sdist:
            path = member.name.partition("/")[2]
            wanted = not member.isdir() and (only is None or path in only)
            if wanted and (content := sdist.extractfile(member)):
                yield path, File(content.read(), bool(member.mode & 0o100))


def place(changes: Mapping[str, File | None], folder: Path) -> None:
    for path, file in changes.items():
        target = folder / path
        if file is None:
            target.unlink(missing_ok=True)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(file.data)
            target.chmod(file.mode)
