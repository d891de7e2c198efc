"""`make bench`: each figure is a ratio of two things measured in turn, in this run."""

import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ...host import files, paths
from ...host.errors import Failure, say
from ...series.pin import Release
from ...wheel import recipe
from . import (
    bodies,
    budget,
    build,
    chart,
    constraints,
    engines,
    jumps,
    schemas,
    steps,
    storm,
)
from .figures import HEADER, Figure, settled

SUITES = (
    "engines",
    "constraints",
    "jumps",
    "budget",
    "bodies",
    "steps",
    "wheel",
    "storm",
)
_ON_ANY_ENGINE = ("engines", "steps", "wheel")


def bench(releases: list[Release], suite: str, device: str, corpus: str) -> None:
    """Print the figures and write them to `dist/`. Raises if a goal is missed."""
    if suite == "schemas":
        return schemas.measure(releases[-1], corpus, _hardware())
    if suite and suite not in SUITES:
        known = ", ".join([*SUITES, "schemas"])
        raise Failure(f"Unknown suite {suite!r}. Choose from: {known}.")
    if corpus:
        raise Failure("Only one suite reads CORPUS. Add SUITE=schemas.")
    recipe.check_device(device)
    lines, figures = [_hardware(), "", HEADER], []
    print(*lines, sep="\n", flush=True)
    for figure in _measure(releases, [suite] if suite else list(SUITES), device):
        print(figure.row(), flush=True)
        figures.append(figure)
    if not figures:
        raise Failure(f"SUITE={suite} has nothing for that release. Omit RELEASE=.")
    lines += [figure.row() for figure in figures]
    files.write(paths.DIST / "performance.md", "\n".join([*lines, ""]).encode())
    files.write(paths.DIST / "performance.svg", chart.render(figures).encode())
    say("The table and its chart are dist/performance.md and dist/performance.svg.")
    if missed := [figure.work for figure in figures if not figure.met]:
        raise Failure(f"Missed: {'; '.join(missed)}. Repeat on an idle machine.")


def _measure(
    releases: list[Release], suites: list[str], device: str
) -> Iterator[Figure]:
    """`releases` come oldest first. What they share is measured on the newest."""
    newest = releases[-1]
    runs = [("engines", partial(engines.measure, each)) for each in reversed(releases)]
    runs += [
        ("constraints", partial(constraints.measure, newest)),
        ("jumps", partial(jumps.measure, newest)),
        ("jumps", partial(engines.measure_without_jumps, newest)),
        ("budget", partial(budget.measure, newest)),
        ("bodies", partial(bodies.measure, newest)),
        ("steps", partial(steps.measure, newest, device)),
        ("wheel", partial(build.measure, newest)),
        ("storm", partial(storm.measure, newest)),
    ]
    for suite, measure in runs:
        if suite in suites and (newest.engine == "v1" or suite in _ON_ANY_ENGINE):
            yield from settled(measure)


def _hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else recipe.host()}, {os.cpu_count()} cores"
