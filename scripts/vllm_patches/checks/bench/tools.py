"""Hermes tool calls: steps, first tokens for long lists of tools, and free text.

The markers are tokens, as in a model that calls tools. The chat template leaves the
tools out of the prompt, so that the prompt's length does not hide the grammar's cost.
Steps are counted on SmolLM2, and the rest is timed on `pythia-70m`.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from ...host.errors import say
from ...series.pin import Release
from ..engine_env import install, run_script
from .figures import STOCK, Figure, Pairs
from .servers import ONE_THREAD
from .turns import Engine, side_by_side

FREE_TEXT_ROUNDS = 7
_STRICT = f"{STOCK}, strict tools"


def measure(release: Release) -> Iterator[Figure]:
    """The figures for a call, for lists of tools, and for text that calls none."""
    ours, stock = install(release), install(release, stock=True)
    say("Counting the steps of a required call")
    work = "Jump-forward: a required call with six short arguments"
    counts = [(int(a), int(b)) for a, b in _in_engines(ours, stock, "steps", 1)]
    yield Figure(work, _STRICT, "steps", "≤ 0.5", [*counts])
    yield from _lists(ours, stock)
    say("Generating free text beside strict tools, on both sides in turn")
    warm = _in_engines(ours, stock, "text", 1 + FREE_TEXT_ROUNDS)[1:]
    work = "Free text under `auto` with 8 strict tools, batch 32"
    yield Figure(work, _STRICT, "tokens/s", "≥ 0.98", warm)


def _in_engines(ours: Path, stock: Path, work: str, rounds: int) -> Pairs:
    with ExitStack() as stack:
        engines = [Engine(p, stack, "bench_tool_calls.py", work) for p in (ours, stock)]
        for engine in engines:
            engine.await_start()
        found = (side_by_side([(e, work) for e in engines]) for _ in range(rounds))
        return [(own, other) for own, other in found]


def _lists(ours: Path, stock: Path) -> Iterator[Figure]:
    say("Sending lists of tools to the stock CPU build and ours in turn")
    report = run_script(ours, "bench_tool_lists.py", str(stock), **ONE_THREAD)
    first = "First token of a required call"
    for key, tools in (
        ("strict", "strict tools"),
        ("unsaid", "tools without `strict`"),
    ):
        for age, pairs in report[key].items():
            yield Figure(f"{first}: 128 {tools}, {age} list", STOCK, "s", "≤ 1", pairs)
    work = f"{first}: 128 strict tools, one changed"
    yield Figure(work, "A known list", "s", "≤ 2", report["changed"])
    work = "A new list of 1,280 strict tools"
    yield Figure(f"{work}: first token", "128 tools", "s", "≤ 12", report["tenfold"])
    yield Figure(f"{work}: Python's memory", "128 tools", "MB", "≤ 12", report["peak"])
