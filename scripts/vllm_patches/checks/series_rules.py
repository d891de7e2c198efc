"""The rules that a series, and the checkout around it, must follow."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..host import git, paths
from ..series import added_files, needs, pin, python_files, reach, series, status
from ..series.apply import Applied, apply
from ..series.patch import Patch
from ..series.pin import Release
from ..tree import checkout, commits, state

_STATUS = r"Pending|Submitted https://\S+|Backport \S+|Inappropriate .+"


def series_problems() -> Iterator[str]:
    """One line for each broken rule, in any release."""
    used: set[Path] = set()
    releases = pin.load_all()
    for release in releases:
        patches = series.load(release)
        reach.check_repackable(release, patches)
        applied = apply(release, patches)
        used.update(added_files.of_patches(release, patches).values())
        yield from _export_problems(release, applied)
        yield from _prefix_problems(release, applied)
        for position, patch in enumerate(patches):
            for problem in _header_problems(patch, patches[:position]):
                yield f"{paths.shown(release.folder / patch.name)}: {problem}"
        yield from unlisted_problems(release)
    shared = {folder for release in releases for folder in release.shared_files}
    for folder in [*sorted(shared), *(release.own_files for release in releases)]:
        for path in added_files.stored_in(folder):
            if path not in used:
                yield f"{paths.shown(path)}: no patch adds it. Add or remove it."


def unlisted_problems(release: Release) -> Iterator[str]:
    """One line for each patch that lies beside the series, and is not in it."""
    for path in series.unlisted(release):
        yield f"{paths.shown(path)}: not in the series. List or remove it."


def _prefix_problems(release: Release, applied: Applied) -> Iterator[str]:
    """A line for each patch that leaves invalid Python, or needs a later one."""
    needed = needs.of_series(applied)
    reported = set()
    for position, (patch, changes) in enumerate(applied.steps):
        where = paths.shown(release.folder / patch.name)
        for path, file in changes.items():
            original = applied.originals.get(path)
            problem = python_files.syntax_problem(path, file, original)
            if problem and path not in reported:
                reported.add(path)
                yield f"{where}: leaves invalid Python in {problem}. Correct it."
        for later, _ in applied.steps[position + 1 :]:
            if later in needed[patch]:
                yield f"{where}: needs {later.name}, which comes later. Reorder them."


def _header_problems(patch: Patch, earlier: list[Patch]) -> Iterator[str]:
    # Upstream has tested a backport, and a plain diff does not name its author.
    if not patch.subject or not (patch.author or patch.is_backport):
        yield "needs From: and Subject: lines."
    for key in ("Upstream-Status", "Test", "Drop-When"):
        if not any(patch.field(key)) and not (key == "Test" and patch.is_backport):
            yield f"needs a line `{key}: ...`."
    for stated in patch.field("Upstream-Status"):
        if not re.fullmatch(_STATUS, stated):
            yield (
                "Upstream-Status must be Pending, Submitted URL, Backport VERSION "
                "or Inappropriate REASON."
            )
    for url in patch.field("Bug"):
        if not re.fullmatch(r"https://\S+", url):
            yield f"Bug: must be the URL of a public report, not {url!r}."
    for url in patch.field("Duplicates"):
        if not re.fullmatch(r"https://\S+/pull/\d+", url):
            yield f"Duplicates: must be the URL of a pull request, not {url!r}."
    for key in ("Needs", "Goes-With"):
        for name in patch.field(key):
            if name not in [other.name for other in earlier]:
                yield f"{key}: must name an earlier patch's file, not {name!r}."
    for name in patch.replaces:
        is_there = patch.file and (patch.file.parent / name).exists()
        if is_there or not re.fullmatch(r"\S+\.patch", name):
            yield f"Replaces: must name the file of a patch that is gone, not {name!r}."
    for test in patch.tests:
        file, *names = test.partition("[")[0].split("::")
        path = paths.ROOT / file
        if not path.is_file() or not all(
            re.search(rf"(def|class) {re.escape(name)}\b", path.read_text())
            for name in names
        ):
            yield f"its Test: {test} does not exist."


def _export_problems(release: Release, applied: Applied) -> Iterator[str]:
    """A line for each patch that `make tree export` would write differently."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        git.output(folder, "init", "--quiet")
        base = checkout.root_commit(
            folder, state.BASE, "upstream", applied.originals.items()
        )
        head = checkout.commit_series(folder, base, applied)
        patches, _ = commits.read(folder, base, head, series.load(release))
    for patch in patches:
        if (path := release.folder / patch.name).read_bytes() != patch.render():
            yield (
                f"{paths.shown(path)}: export would change it. "
                f"Run `make tree export RELEASE={release.version}`."
            )


def checkout_problems() -> Iterator[str]:
    """One line for a stale table of patches, and one for a wrong gitlink."""
    if not status.PAGE.exists() or status.PAGE.read_bytes() != status.page():
        yield f"{paths.shown(status.PAGE)}: the table is stale. Run `make status`."
    if link := git.gitlink(paths.ROOT):
        pinned = pin.load(paths.DEFAULT_RELEASE).commit
        if not pinned or not link.startswith(pinned):
            yield (
                f"vllm: the gitlink is {link[:12]}, but the pin's commit is {pinned}. "
                "Run `make submodule`, or `git rm --cached vllm`."
            )
