"""Where the whole files that patches add are stored.

A release's own `files/` folder is looked up first, then `patches/files-<engine>/`,
which the releases of one engine share, and then `patches/files/`, which all share.
An overlay's patches take theirs from the overlay's `files/` alone.
"""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ..host import paths
from ..host.errors import Failure
from . import pin
from .patch import Patch
from .pin import Release
from .sdist import File

# What file managers and editors leave in a folder.
_LITTER = re.compile(r"\..*|.*~|.*\.(orig|rej)|Thumbs\.db|desktop\.ini")


def _folders(release: Release) -> list[Path]:
    shared = [] if release.overlay else release.shared_files
    return [release.top_folder / "files", *shared]


def places(release: Release, path: str) -> list[Path]:
    """Where the top series could store the file, in the order of look-up."""
    return [folder / path for folder in _folders(release)]


def find(release: Release, path: str) -> Path | None:
    """The stored file that the release uses for `path`, if there is one."""
    return next((place for place in places(release, path) if place.is_file()), None)


def require(release: Release, patch: Patch, path: str) -> Path:
    """As `find`, but raises `Failure` for a file that is missing."""
    layer = release if patch.owner else release.ours
    if found := find(layer, path):
        return found
    own, *shared = map(paths.shown, places(layer, path))
    raise Failure(
        f"{patch.title} adds {path}, but {own} is missing"
        + "".join(f", and so is {place}" for place in shared)
        + ". Restore the file, or correct the Adds line."
    )


def read(stored: Path) -> File:
    """A stored file, as it goes into the tree.

    An overlay's text reads the same from a checkout on Windows, with its CRLF or BOM.
    """
    file = File.read(stored)
    if stored.is_relative_to(paths.PATCHES) or b"\0" in file.data:
        return file
    text = file.data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    return File(text, file.executable)


def of_patches(release: Release, patches: list[Patch]) -> dict[str, Path]:
    """The stored file for each path that the patches add."""
    return {
        path: require(release, patch, path) for patch in patches for path in patch.adds
    }


def place_for_new(release: Release, path: str) -> Path:
    """Where to store a new file: with the nearest package above it, or else as own.

    A shared package's subpackage for one engine, such as `v1/`, goes with that engine.
    A file that another release of the engine has as its own is this one's own too.
    """
    own, *shared = _folders(release)
    alike = (other for other in pin.load_all() if other.engine == release.engine)
    if any((other.own_files / path).exists() for other in alike):
        return own / path
    for package in PurePosixPath(path).parents:
        for folder in (*shared, own):
            if not (folder / package / "__init__.py").is_file():
                continue
            below = PurePosixPath(path).parent.relative_to(package).parts
            if folder == paths.SHARED_FILES and release.engine in below:
                return (shared[0] if shared[0].is_dir() else own) / path
            return folder / path
    return own / path


def stored_in(folder: Path) -> Iterator[Path]:
    """The files below one of the `files/` folders, less Python's caches."""
    for path in sorted(folder.rglob("*")):
        if path.is_file() and "__pycache__" not in path.relative_to(folder).parts:
            yield path


def of_overlay(release: Release) -> list[str]:
    """The path in the tree of each file in the overlay's `files/` folder."""
    folder = release.top_folder / "files"
    stored = [file for file in stored_in(folder) if not _LITTER.fullmatch(file.name)]
    for file in stored:
        if file.parent == folder or re.search(
            r"[\s,]", str(file.parent.relative_to(folder))
        ):
            raise Failure(
                f"{paths.shown(file)}: store it at its path in upstream's tree, such "
                "as files/vllm/acme.py, in folders without a space or comma."
            )
    return [str(file.relative_to(folder)) for file in stored]
