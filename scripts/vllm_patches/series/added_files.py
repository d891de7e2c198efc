"""Where the whole files that patches add are stored.

A release's own `files/` folder is looked up first, then the shared `patches/files/`.
"""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ..host import paths
from ..host.errors import Failure
from .patch import Patch
from .pin import Release


def places(release: Release, path: str) -> tuple[Path, Path]:
    """Where the file could be: among the release's own, and among the shared ones."""
    return release.own_files / path, paths.SHARED_FILES / path


def find(release: Release, path: str) -> Path | None:
    """The stored file that the release uses for `path`, if there is one."""
    return next((place for place in places(release, path) if place.is_file()), None)


def require(release: Release, patch: Patch, path: str) -> Path:
    """As `find`, but raises `Failure` for a file that is missing."""
    if found := find(release, path):
        return found
    own, shared = map(paths.shown, places(release, path))
    raise Failure(
        f"{patch.name} adds {path}, but {own} is missing, and so is {shared}. "
        "Restore the file, or correct the Adds line."
    )


def of_patches(release: Release, patches: list[Patch]) -> dict[str, Path]:
    """The stored file for each path that the patches add."""
    return {
        path: require(release, patch, path) for patch in patches for path in patch.adds
    }


def place_for_new(release: Release, path: str) -> Path:
    """Where a new file belongs: shared if it lies in a shared package, else own."""
    own, shared = places(release, path)
    package = PurePosixPath(path).parts[:2]
    is_shared = paths.SHARED_FILES.joinpath(*package, "__init__.py").is_file()
    return shared if is_shared else own


def stored_in(folder: Path) -> Iterator[Path]:
    """The files below one of the `files/` folders, less Python's caches."""
    for path in sorted(folder.rglob("*")):
        if path.is_file() and "__pycache__" not in path.relative_to(folder).parts:
            yield path
