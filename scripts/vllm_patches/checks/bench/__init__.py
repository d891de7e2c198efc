"""`make bench`: each figure is a ratio of two things measured in turn, in this run.

Every suite runs once, for the rounds that its constants name, whatever it finds.
"""

import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from ...host import paths
from ...host.errors import Failure, say
from ...series import build_version, pin, whole
from ...series.pin import Release
from ...wheel import recipe
from ..engine_env import install
from . import (
    adapters,
    build,
    constraints,
    engines,
    gpu,
    jumps,
    samplers,
    schemas,
    servers,
    steps,
    storm,
    tables,
    tool_schemas,
    tools,
)
from .corpus import read_corpus
from .figures import Figure

_ON_ANY_ENGINE = ("engines", "steps", "wheel")


def bench(releases: list[Release], suite: str, device: str, corpus: str) -> None:
    """Print the figures and put them into the docs. Raises if a goal is missed.

    `engines` runs on each release, and the rest on the only one, or else the default.
    """
    main = releases[0] if len(releases) == 1 else pin.load(paths.DEFAULT_RELEASE)
    suites: dict[str, Callable[[Release], Iterable[Figure]]] = {
        "engines": engines.measure,
        "constraints": constraints.measure,
        "jumps": jumps.measure,
        "tools": tools.measure,
        "adapters": adapters.measure,
        "budget": servers.measure_budget,
        "bodies": servers.measure_bodies,
        "steps": partial(steps.measure, device=device),
        "samplers": partial(samplers.measure, device=device),
        "wheel": build.measure,
        "storm": storm.measure,
        "gpu": gpu.measure,
    }
    if suite not in ("", *suites, "schemas"):
        known = ", ".join([*suites, "schemas"])
        raise Failure(f"Unknown suite {suite!r}. Choose from: {known}.")
    if main.engine != "v1" and suite not in ("", *_ON_ANY_ENGINE):
        raise Failure(f"SUITE={suite} has nothing for that release. Omit RELEASE=.")
    if corpus and suite not in ("schemas", "tools"):
        raise Failure("Two suites read CORPUS. Add SUITE=schemas or SUITE=tools.")
    recipe.check_device(device)
    tables.read()  # A broken page stops the run now, and not after a suite.
    if suite == "schemas":
        figures, missed = schemas.measure(main, corpus, _processor())
        if figures:
            print("", tables.HEADER, sep="\n")
            missed += _publish(figures, suite, main)
        return _fail_for(missed)
    if corpus:
        entries = read_corpus(corpus)
        ours, stock = install(main), install(main, stock=True)
        return _fail_for(tool_schemas.judge(ours, stock, entries))

    every = list(suites if main.engine == "v1" else _ON_ANY_ENGINE)
    if device == "cpu" and "gpu" in every:
        every.remove("gpu")
    missed = []
    print(tables.HEADER, flush=True)
    for name in [suite] if suite else every:
        is_on_cuda = device == "cuda" and name in ("steps", "samplers")
        label = f"{name} on CUDA" if is_on_cuda else name
        for release in reversed(releases) if name == "engines" else [main]:
            missed += _publish(list(suites[name](release)), label, release)
    say("The rows are in docs/performance.md and docs/benchmarks.md.")
    _fail_for(missed)


def _publish(figures: list[Figure], suite: str, release: Release) -> list[str]:
    """The titles of the figures that miss their goals. It prints and records all."""
    version = str(build_version.of(release, whole.applied(release)))
    rows = [tables.Row(*f.cells(), suite, version, _processor()) for f in figures]
    print(*rows, sep="\n", flush=True)
    tables.record(rows)
    return [f"{f.work} ({release.version})" for f in figures if not f.met]


def _fail_for(missed: list[str]) -> None:
    if missed:
        raise Failure(f"Missed: {'; '.join(missed)}. Mend it, or publish the miss.")


def _processor() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else recipe.host()}, {os.cpu_count()} cores"
