"""`make lint OVERLAY=`: what would break a team's wheel. Its style is its own."""

from collections.abc import Iterator

from ..host import paths, ruff
from ..host.errors import Failure, say
from ..series.apply import Applied
from ..series.pin import Release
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
    """A line for each name that the overlay's patches use and nothing defines."""
    last = {path: patch for patch, step in theirs.steps for path in step}
    args = ["check", "--isolated", "--select=F821"]
    for path, file in theirs.changes.items():
        if not file or not path.endswith(".py"):
            continue
        before = original.data if (original := theirs.originals.get(path)) else b""
        for each in ruff.new_findings(paths.ROOT, args, path, before, file.data):
            if each.code == "F821":  # Syntax errors are reported whatever is selected.
                yield (
                    f"{last[path].where(path)}: {each.message} in {path}, "
                    f"line {each.row}. Import or define it."
                )
