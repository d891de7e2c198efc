"""`make status`: each series as a table, on the screen and in the docs."""

import re

from ..host import files, paths
from . import added_files, pin, series
from .patch import Patch
from .pin import Release

PAGE = paths.ROOT / "docs" / "patches.md"
_INTRO = """# Patches

`make status` writes this page. *Edits* counts the lines added to and removed from \
upstream's files, and *Adds* the lines of the whole files that a patch brings, \
shared or the release's own.
"""


def status(releases: list[Release]) -> None:
    """Print these releases' tables, and bring the page up to date."""
    print("\n".join(map(_table, releases)), end="")
    write_page()


def page() -> bytes:
    """What the page should hold, for all releases."""
    return "\n".join([_INTRO, *map(_table, pin.load_all())]).encode()


def write_page() -> None:
    if not PAGE.exists() or PAGE.read_bytes() != page():
        files.write(PAGE, page())


def _table(release: Release) -> str:
    patches = series.load(release)
    rows = [["Patch", "Subject", "Upstream", "Edits", "Adds", "Test"]]
    for patch in patches:
        state = " ".join(patch.field("Upstream-Status"))
        tests = ", ".join(path.rpartition("/")[2] for path in patch.test_files)
        state = re.sub("^Inappropriate .*", "Inappropriate", state)
        rows.append([patch.name, patch.subject, state, *_size(release, [patch]), tests])
    rows.append(["In all", "", "", *_size(release, patches), ""])
    rows = [[cell.replace("|", r"\|") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = (" | ".join(map(str.ljust, row, widths)) for row in rows)
    return f"## {release.version}\n\n" + "".join(f"| {line} |\n" for line in lines)


def _size(release: Release, patches: list[Patch]) -> list[str]:
    plus, minus = (sum(patch.line_counts[side] for patch in patches) for side in (0, 1))
    added = added_files.of_patches(release, patches).values()
    lines = sum(path.read_bytes().count(b"\n") for path in added)
    return [f"+{plus} -{minus}", str(lines)]
