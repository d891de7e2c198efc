"""`make lint OVERLAY=`: what would break a team's wheel. Its style is its own."""

import json
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..host import venvs
from ..host.errors import Failure, say
from ..series import sdist
from ..series.apply import Applied
from ..series.pin import Release
from ..series.sdist import File
from ..wheel import overlay_lock, recipe
from . import series_rules


def lint(releases: list[Release]) -> None:
    """Raise `Failure`, as `make wheel` would, or for any of these rules."""
    problems: list[str] = []
    for release in releases:
        applied = recipe.plan_on_any_host(release).applied
        problems += series_rules.unlisted_problems(release)
        problems += overlay_lock.problems(release)
        problems += _undefined_names(applied.of_overlay)
    if problems:
        say("\n".join(problems))
        raise Failure("Lint failed: the overlay's checks.")
    say("The overlay is in order.")


def _undefined_names(theirs: Applied) -> Iterator[str]:
    """A fix can merge cleanly, and use a name that only its own base had imported."""
    last = {path: patch for patch, step in theirs.steps for path in step}
    known = _findings({path: theirs.originals.get(path) for path in last})
    found = _findings(theirs.changes)
    for (path, message), line in found.items():
        if (path, message) not in known:
            yield (
                f"{last[path].where(path)}: {message} in {path}, line {line}. "
                "Import or define it."
            )


def _findings(sources: Mapping[str, File | None]) -> dict[tuple[str, str], int]:
    """The line of each undefined name, by the file's path and ruff's message."""
    options = ["--isolated", "--no-cache", "--select=F821", "--output-format=json"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        sdist.place(sources, folder)
        ruff = venvs.dev().with_name("ruff")
        shown = subprocess.check_output(
            [ruff, "check", "--quiet", "--exit-zero", *options], cwd=folder
        )
    lines = {}
    for each in json.loads(shown):
        if each["code"] == "F821":
            path = str(Path(each["filename"]).relative_to(folder))
            lines[path, each["message"]] = each["location"]["row"]
    return lines
