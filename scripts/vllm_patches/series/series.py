"""A release's `series` file: which patches, in which order."""

from collections.abc import Iterator
from pathlib import Path

from ..host import files, paths
from ..host.errors import Failure
from .patch import Patch
from .pin import Release

# The patch that makes the engine run on a CPU. "Stock" is upstream plus this one.
CPU_PATCH = "cpu-build.patch"


def path(release: Release) -> Path:
    return release.folder / "series"


def file_name(typed: str) -> str:
    """The patch that a user means by a name, with or without folder and suffix."""
    name = Path(typed).name
    return name if name.endswith((".patch", ".diff")) else f"{name}.patch"


def _lines(release: Release) -> Iterator[tuple[str, list[str]]]:
    for line in files.read_typed(path(release)).splitlines():
        yield line, line.partition("#")[0].split()


def names(release: Release) -> list[str]:
    """The patches' file names, in order. Raises `Failure` for a wrong line."""
    found: list[str] = []
    for number, (_, words) in enumerate(_lines(release), 1):
        if not words:
            continue
        name, *options = words
        where = f"{paths.shown(path(release))}, line {number}"
        if options not in ([], ["-p1"]):
            raise Failure(
                f"{where}: unexpected {' '.join(options)!r}. "
                "Write one file name a line; the only option is -p1."
            )
        if name in found:
            raise Failure(f"{where}: {name} is listed twice. Remove one line.")
        if "/" in name or not (release.folder / name).is_file():
            raise Failure(
                f"{where}: {paths.shown(release.folder)} has no file {name!r}. "
                "Correct the name or remove the line."
            )
        found.append(name)
    return found


def load(release: Release) -> list[Patch]:
    """The release's patches, in order."""
    return [
        Patch.parse(name, (release.folder / name).read_bytes())
        for name in names(release)
    ]


def render(release: Release, order: list[str]) -> bytes:
    """The series file for `order`. Comments stay with the patch below them."""
    if order == names(release):
        return path(release).read_bytes()
    blocks: dict[str, list[str]] = {}
    pending: list[str] = []
    for line, words in _lines(release):
        if not words:
            pending.append(line)
        elif words[0] in order:
            blocks[words[0]], pending = [*pending, line], []
    lines = [line for name in order for line in blocks.get(name, [name])] + pending
    return "".join(f"{line}\n" for line in lines).encode()
