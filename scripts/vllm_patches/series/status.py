"""`make status`: each series as a table, on the screen and in the docs."""

import re
import textwrap

from ..host import files, paths
from ..host.errors import Failure
from . import added_files, needs, pin, whole
from .patch import Patch
from .pin import Release

PAGE = paths.ROOT / "docs" / "patches.md"
_INTRO = """# Patches

`make status` writes this page. *Edits* counts the lines added to and removed from \
upstream's files, and *Adds* the lines of the whole files that a patch brings, \
shared or the release's own.
"""


def status(releases: list[Release]) -> None:
    """Print each release's table and who needs whom, and bring our page up to date."""
    if not releases[0].overlay:
        write_page()
    print("\n".join(f"{_table(each)}\n{_needs(each)}" for each in releases), end="")


def page() -> bytes:
    """What the page should hold, for all releases."""
    return "\n".join([_INTRO, *map(_table, pin.load_all())]).encode()


def write_page() -> None:
    if not PAGE.exists() or PAGE.read_bytes() != page():
        files.write(PAGE, page())


def _table(release: Release) -> str:
    patches = whole.patches(release)
    rows = [["Patch", "Subject", "Upstream", "Edits", "Adds", "Test"]]
    for patch in patches:
        state = " ".join(patch.field("Upstream-Status"))
        tests = ", ".join(path.rpartition("/")[2] for path in patch.test_files)
        state = re.sub("^Inappropriate .*", "Inappropriate", state)
        rows.append(
            [patch.title, patch.subject, state, *_size(release, [patch]), tests]
        )
    rows.append(["In all", "", "", *_size(release, patches), ""])
    rows = [[cell.replace("|", r"\|") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = (" | ".join(map(str.ljust, row, widths)) for row in rows)
    title = release.title if release.overlay else release.version
    table = f"## {title}\n\n" + "".join(f"| {line} |\n" for line in lines)
    if not release.overlay:
        return table
    notes = [f"Leaves out {name}\n" for name in whole.left_out(release)]
    notes += [f"Requires {each}\n" for each in release.overlay.requires]
    return "\n".join([table, "".join(notes)]) if notes else table


def _needs(release: Release) -> str:
    """For each patch, what it needs itself, and all that cannot go without it."""
    try:
        needed = needs.of_series(whole.applied(release))
    except Failure as error:
        return f"Who needs whom is not known: {error}\n"
    with_all = {patch: needs.with_all_needed([patch], needed) for patch in needed}
    lines = ["Who needs whom (a patch can be left out with all that it is needed by):"]
    for patch in needed:
        lines.append(_short(patch))
        related = {
            "needs": [other for other in needed if other in needed[patch]],
            "needed by": [p for p in needed if p != patch and patch in with_all[p]],
        }
        for how, others in related.items():
            lines += textwrap.wrap(
                ", ".join(map(_short, others)),
                width=88,
                initial_indent=f"  {how:11}",
                subsequent_indent=" " * 13,
                break_on_hyphens=False,
            )
    return "".join(f"{line}\n" for line in lines)


def _short(patch: Patch) -> str:
    return patch.title.removesuffix(".patch")


def _size(release: Release, patches: list[Patch]) -> list[str]:
    plus, minus = (sum(patch.line_counts[side] for patch in patches) for side in (0, 1))
    added = added_files.of_patches(release, patches).values()
    lines = sum(path.read_bytes().count(b"\n") for path in added)
    return [f"+{plus} -{minus}", str(lines)]
