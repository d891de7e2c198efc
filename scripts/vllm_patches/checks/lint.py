"""`make lint`: ruff, mypy, import-linter, actionlint, and the rules of a series."""

import shutil
import subprocess

from ..host import paths, process, venvs
from ..host.errors import Failure, say
from ..series import build_version, series
from ..series.apply import apply
from ..series.pin import Release
from . import for_upstream_rules, import_rules, overlay_rules, series_rules, type_check

_TOOLS = {
    "ruff check": ["ruff", "check"],
    "ruff format": ["ruff", "format", "--check"],
    "mypy": ["mypy"],
    "import-linter": ["lint-imports", "--no-cache", "--no-logo"],
}


def lint(releases: list[Release]) -> None:
    """Run every check, and name those that fail.

    Types and the wheel's imports are checked only for `releases`. With an overlay,
    only that is checked.
    """
    if releases[0].overlay:
        overlay_rules.lint(releases)
        return
    failed = [name for name, command in _TOOLS.items() if not _passes(*command)]
    if not shutil.which("actionlint"):
        say("actionlint is not installed, so .github/workflows/ was not checked.")
    elif subprocess.call(["actionlint"], cwd=paths.ROOT):
        failed.append("actionlint")

    if problems := [*series_rules.series_problems(), *series_rules.checkout_problems()]:
        say("\n".join(problems))
        failed.append("the series checks")
    if problems := list(for_upstream_rules.problems()):
        say("\n".join(problems))
        failed.append("the checks of for-upstream/")
    for note in for_upstream_rules.unused():
        say(note)
    for release in releases:
        say(f"Checking the imports and types of what {release.version} adds")
        applied = apply(release, series.load(release))
        if report := import_rules.report(applied):
            say(report)
            failed.append(f"import-linter on {release.version}")
        if problems := type_check.problems(release, applied):
            say("\n".join(problems))
            failed.append(f"mypy on {release.version}")
        if (version := build_version.of(release, applied)).digest:
            say(f"{version} is not released. Run `make release` before you ship it.")
    if failed:
        raise Failure(f"Lint failed: {', '.join(failed)}.")
    say("The series are in order.")


def _passes(tool: str, *args: str) -> bool:
    env = process.environment()
    if tool == "lint-imports":  # It finds the package as Python does.
        env["PYTHONPATH"] = str(paths.ROOT / "scripts")
    command = [str(venvs.dev().with_name(tool)), *args]
    return subprocess.call(command, cwd=paths.ROOT, env=env) == 0
