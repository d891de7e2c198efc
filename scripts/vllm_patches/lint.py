"""`make lint`: ruff, mypy, and the rules that a series must follow."""

import re
import subprocess
from collections.abc import Iterator

from . import pin, process, project, reach, series, venvs
from .apply import apply
from .errors import Failure, say
from .patch import Patch

_STATUS = r"Pending|Submitted https://\S+|Backport \S+|Inappropriate .+"


def lint() -> None:
    python = venvs.dev()
    failed = [
        " ".join(tool)
        for tool in (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"])
        if subprocess.call(
            [python, "-Pm", *tool], cwd=project.ROOT, env=process.environment()
        )
    ]
    if problems := list(series_problems()):
        say("\n".join(problems))
        failed.append("the series checks")
    if failed:
        raise Failure(f"Lint failed: {', '.join(failed)}.")
    say("The series are in order.")


def series_problems() -> Iterator[str]:
    owned: set[str] = set()
    for version in pin.versions():
        release = pin.load(version)
        patches = series.load(release)
        reach.check_repackable(release, patches)
        apply(release, patches)
        for patch in patches:
            owned.update(patch.adds)
            for problem in _header_problems(patch):
                yield f"{project.shown(release.folder / patch.name)}: {problem}"
        listed = {patch.name for patch in patches}
        for path in sorted(release.folder.glob("*.patch")):
            if path.name not in listed:
                yield f"{project.shown(path)}: not in the series. List or remove it."
    for path in sorted(project.ADDED_FILES.rglob("*")):
        name = path.relative_to(project.ADDED_FILES)
        if (
            path.is_file()
            and "__pycache__" not in name.parts
            and str(name) not in owned
        ):
            yield f"{project.shown(path)}: no patch adds it. Add or remove it."


def _header_problems(patch: Patch) -> Iterator[str]:
    if not patch.author or not patch.subject:
        yield "needs From: and Subject: lines."
    for key in ("Upstream-Status", "Test", "Drop-When"):
        if not any(patch.field(key)):
            yield f"needs a line `{key}: ...`."
    for status in patch.field("Upstream-Status"):
        if not re.fullmatch(_STATUS, status):
            yield (
                "Upstream-Status must be Pending, Submitted URL, Backport VERSION "
                "or Inappropriate REASON."
            )
    for test in patch.field("Test"):
        if not (project.ROOT / test).is_file():
            yield f"its Test: {test} does not exist."
