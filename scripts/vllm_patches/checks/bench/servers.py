"""What the checks of a request cost a real server, whose engine has one thread.

A server gets its first schema as soon as it has answered one plain request. A new
schema has new field names. A wide request has a new spec in each round, 4 tokens a
sequence, and a worker in its own process.
"""

from collections.abc import Iterator
from typing import Any

from ...host.errors import say
from ...series.pin import Release
from ..engine_env import install, run_script
from .figures import STOCK, Figure

ONE_THREAD = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
"""Leaves a core for the front end and for compiling, as a GPU would."""


def measure_budget(release: Release) -> Iterator[Figure]:
    """A server's start and first tokens, and what a large spec costs a wide request."""
    say("Sending schemas to the stock CPU build and ours in turn, then wide requests")
    report = _beside_stock(release, "bench_budget.py")
    work = "First token under `structured_outputs`"
    for key in ("known", "new"):
        yield Figure(f"{work}, {key} schema", STOCK, "s", "≤ 1.1", report[key])
    work += ", a server's first schema"
    yield Figure(work, STOCK, "s", "≤ 1.2", report["cold"])
    yield Figure("Server start, until `/health`", STOCK, "s", "≤ 1.02", report["start"])
    for request, found in report["wide"].items():
        for what, unit in (("time", "s"), ("memory", "MB")):
            work = f"{request}: {what}"
            yield Figure(work, "Without the spec", unit, "≤ 1.5", found[unit])


def measure_bodies(release: Release) -> Iterator[Figure]:
    """What a large body costs: past the limit on values, and below it."""
    say("Sending large bodies to the stock CPU build and ours in turn")
    report = _beside_stock(release, "bench_bodies.py")
    pairs = [(seconds, 1.0) for seconds in report["refusal"]]
    yield Figure("Refusing a body of 4 million objects", "A limit", "s", "≤ 1", pairs)
    for body, pairs in report["below"].items():
        yield Figure(f"A body of {body}", STOCK, "s", "≤ 1.1", pairs)


def _beside_stock(release: Release, script: str) -> Any:
    stock = str(install(release, stock=True))
    return run_script(install(release), script, stock, **ONE_THREAD)
