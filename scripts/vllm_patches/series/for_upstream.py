"""What goes upstream with a patch: its tests, its docs and its pull request's text.

It lies in `patches/for-upstream/<patch>/`, unless a release has a folder of its own for
the patch. It is in no wheel or digest.
"""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..host import files, paths
from ..host.errors import Failure
from . import added_files
from .patch import Patch
from .pin import Release
from .sdist import File

SHARED = paths.PATCHES / "for-upstream"
TEXT_FILE = "pull-request.md"
_HEADINGS = ["Problem", "Change", "How to try it"]
_FOLDERS = ("tests/", "docs/", "examples/")
# A fenced block is matched whole, so that a comment in it is no heading.
_FENCE_OR_HEADING = re.compile(r"(?ms)^```.*?^```|^## +([^\n]*?) *$")


@dataclass(frozen=True)
class Text:
    problem: str
    change: str
    how_to_try: str


@dataclass(frozen=True)
class Extras:
    patch: Patch
    folder: Path
    files: dict[str, File]
    """By their paths in upstream's tree."""
    text: Text | None

    @property
    def tests(self) -> list[str]:
        """The files that pytest collects."""
        return [
            path
            for path in self.files
            if path.startswith("tests/") and PurePosixPath(path).match("test_*.py")
        ]

    @property
    def test_command(self) -> str | None:
        return shlex.join(["pytest", *self.tests]) if self.tests else None

    @property
    def gaps(self) -> list[str]:
        """A sentence for each thing that a reviewer will miss, with where it goes."""
        where = paths.shown(self.folder)
        found = []
        if not self.tests:
            found.append(f"has no tests for upstream. Add {where}/tests/.../test_*.py.")
        if not self.text:
            found.append(f"has no text for a pull request. Add {where}/{TEXT_FILE}.")
        has_docs = any(path.startswith("docs/") for path in self.files)
        if "[Feature]" in self.patch.subject and not has_docs:
            found.append(f"is a feature without docs. Add a page under {where}/docs/.")
        return [f"{self.patch.name} {gap}" for gap in found]


def root(release: Release) -> Path:
    """Where the release has its own folders."""
    return release.folder / SHARED.name


def folder(release: Release, patch: Patch) -> Path:
    """The release's own folder for the patch, if that has files; or the shared one.

    Nothing shared applies to a patch that is not for upstream.
    """
    own = root(release) / Path(patch.name).stem
    if patch.is_inappropriate or any(added_files.stored_in(own)):
        return own
    return SHARED / own.name


def load(release: Release, patch: Patch) -> Extras:
    """The patch's extras, empty without a folder. Raises `Failure` if malformed."""
    home = folder(release, patch)
    found, text = {}, None
    for stored in added_files.stored_in(home):
        path = stored.relative_to(home).as_posix()
        if path == TEXT_FILE:
            text = _read_text(stored)
        elif path.startswith(_FOLDERS):
            found[path] = File.read(stored)
        else:
            raise Failure(
                f"{paths.shown(stored)}: only {', '.join(_FOLDERS)} and {TEXT_FILE} "
                "belong here. Move it there, or into the patch."
            )
    return Extras(patch, home, found, text)


def _read_text(path: Path) -> Text:
    source = files.read_typed(path)
    headings = [each for each in _FENCE_OR_HEADING.finditer(source) if each[1]]
    found = [each[1] for each in headings]
    if found != _HEADINGS or source[: headings[0].start()].strip():
        wanted = ", ".join(f"`## {name}`" for name in _HEADINGS)
        raise Failure(
            f"{paths.shown(path)}: its sections must be {wanted}, in that order and "
            f"with nothing above them. It has: {', '.join(found) or 'none'}."
        )
    ends = [*(each.start() for each in headings[1:]), len(source)]
    sections = [
        source[heading.end() : end].strip()
        for heading, end in zip(headings, ends, strict=True)
    ]
    if "" in sections:
        empty = _HEADINGS[sections.index("")]
        raise Failure(f"{paths.shown(path)}: `## {empty}` is empty. Write it.")
    return Text(*sections)
