"""A `series` file, ours or an overlay's: which patches, in which order."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..host import files, paths
from ..host.errors import Failure
from . import added_files, patch_paths, pin
from .patch import Patch
from .pin import Release

# The patch that makes the engine run on a CPU. With it alone: the stock CPU build.
CPU_PATCH = "cpu-build.patch"
# Stands as a patch for the files of an overlay that no `Adds:` line names.
LOOSE_FILES = "files"


def path(release: Release) -> Path:
    """The series file that a user edits: the overlay's, or else ours."""
    return release.top_folder / "series"


def _lines(release: Release) -> Iterator[tuple[str, list[str]]]:
    if release.overlay and not path(release).exists():
        return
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
        if "/" in name:
            raise Failure(
                f"{where}: {name} lies in another folder. Put it beside the series."
            )
        if not (release.top_folder / name).is_file():
            raise Failure(
                f"{where}: {paths.shown(release.top_folder)} has no file {name!r}. "
                "Correct the name or remove the line."
            )
        found.append(name)
    return found


def load(release: Release) -> list[Patch]:
    """All of our patches for the release, in order."""
    return [Patch.read(release.folder / name) for name in names(release.ours)]


def load_overlay(release: Release) -> list[Patch]:
    """The overlay's patches for the release, in order. Empty without an overlay."""
    if not (overlay := release.overlay):
        return []
    _require_series(release, pin.versions_in(overlay))
    patches = [
        replace(patch.with_plain_subject(patch.name), owner=overlay.label)
        for patch in (Patch.read(release.top_folder / name) for name in names(release))
    ]
    named = {path for patch in patches for path in patch.adds}
    loose = [path for path in added_files.of_overlay(release) if path not in named]
    if loose:
        body = "\n".join(f"Adds: {path}" for path in loose)
        subject = "Add the files that no patch names"
        patches.insert(0, Patch(LOOSE_FILES, "", subject, body, b"", overlay.label))
    for at, patch in enumerate(patches):
        if not patch_paths.are_from_top(patch):
            earlier = load(release) + patches[:at]
            patches[at] = patch_paths.from_top(release, patch, earlier)
    return patches


def unlisted(release: Release) -> list[Path]:
    """The patches that lie beside the series file, and are not in it."""
    found = [*release.top_folder.glob("*.patch"), *release.top_folder.glob("*.diff")]
    listed = names(release)
    return sorted(file for file in found if file.name not in listed)


def _require_series(release: Release, versions: list[str]) -> None:
    """Raise `Failure` if the overlay has patches that a build would pass over."""
    listing = paths.shown(path(release))
    if path(release).exists():
        return
    overlay = release.top_folder.parent
    for pattern in ("series", "*/series", "*/*/series", "files/vllm", "*/*/files/vllm"):
        for found in overlay.glob(pattern):
            # This checkout may be a submodule of the overlay's repository.
            ours = found.is_relative_to(paths.PATCHES)
            if not ours and str(found.parent.relative_to(overlay)) not in versions:
                raise Failure(
                    f"{paths.shown(found)} is not read there. The series, its patches "
                    f"and files/ belong in {paths.shown(release.top_folder)}."
                )
    if stray := unlisted(release):
        raise Failure(
            f"{listing} is missing. Write it, with one patch's file name a line, "
            f"such as {stray[0].name}."
        )
    if versions and release.version not in versions:
        raise Failure(
            f"The overlay has patches for {', '.join(versions)}, and none for "
            f"{release.version}. Carry them over with `make refresh "
            f"RELEASE={release.version}`. To go without them, make an empty {listing}."
        )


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
