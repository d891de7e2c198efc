"""Extraction on a small real model, through `structured_outputs` on both sides.

Three engines take turns: jump-forward on and off, and stock. All have their default
backend and whitespace. Free text is in tokens per second, as the sides may spell a key
in different numbers of them.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ...host.errors import say
from ...series.pin import Release
from .. import engine_env
from .engines import measure_without_jumps
from .figures import STRUCTURED, Figure, Pairs, in_turn
from .turns import Engine, side_by_side

STARTS = 2
_WORKS = ["extraction 1", "free text", "extraction 16", "extraction 1", "free text"]
"""The rounds of each start."""
_SHORT, _FREE = "six short fields, batch", "mostly free text"
_ROWS = [  # Our engine, its work, the row's title, the unit and the goal.
    ("on", "extraction 1", f"Jump-forward: {_SHORT} 1", "s", "≥ 3"),
    ("on", "extraction 16", f"Jump-forward: {_SHORT} 16", "s", "≥ 2"),
    ("on", "free text", f"Jump-forward: {_FREE}", "tokens/s", "≥ 0.98"),
    ("off", "extraction 1", f"Jump-forward off: {_SHORT} 1", "s", "≥ 1"),
    ("off", "extraction 16", f"Jump-forward off: {_SHORT} 16", "s", "≥ 1"),
    ("off", "free text", f"Jump-forward off: {_FREE}", "tokens/s", "≥ 0.99"),
]


def measure(release: Release) -> Iterator[Figure]:
    """The figures for time and tokens, and for steps on the GPU model runner."""
    ours, stock = (engine_env.install(release, stock=side) for side in (False, True))
    yield from _times(ours, stock)
    yield from _tokens(ours, stock)
    say("Counting steps under async scheduling")
    steps, stocks_steps = (
        engine_env.run_script(python, "demo_jumps.py", TRITON_INTERPRET="1")["steps"]
        for python in (ours, stock)
    )
    work = "Jump-forward: six short fields, GPU runner, async"
    yield Figure(work, STRUCTURED, "steps", "≤ 0.5", [(steps, stocks_steps)])
    yield measure_without_jumps(release)


def _times(ours: Path, stock: Path) -> Iterator[Figure]:
    say("Extracting fields with and without jump-forward in turn")
    found: dict[tuple[str, str], list[float]] = defaultdict(list)
    contexts: Pairs = []
    for _ in range(STARTS):
        with ExitStack() as stack:
            engines = {
                mode: Engine(python, stack, "bench_jumps.py", mode)
                for mode, python in (("on", ours), ("stock", stock), ("off", ours))
            }
            for engine in engines.values():
                engine.await_start()
            for work in _WORKS:
                figures = side_by_side([(each, work) for each in engines.values()])
                for mode, figure in zip(engines, figures, strict=True):
                    found[mode, work].append(figure)
            long, short = (
                partial(engines["on"].ask, f"context {n}") for n in (2000, 200)
            )
            contexts += in_turn(long, short, 4)[1:]  # The first fills the prefix cache.

    for mode, work, title, unit, goal in _ROWS:
        pairs = list(zip(found[mode, work], found["stock", work], strict=True))
        yield Figure(title, STRUCTURED, unit, goal, pairs)
    work = "A jump's own cost after 2,000 tokens"
    yield Figure(work, "After 200 tokens", "µs", "≤ 1.2", contexts)


def _tokens(ours: Path, stock: Path) -> Iterator[Figure]:
    say("Counting tokens without jump-forward")
    own, other = (engine_env.run_script(p, "bench_tokens.py") for p in (ours, stock))
    work, pair = (
        f"Jump-forward off: {_SHORT} 16, tokens",
        (own["tokens"], other["tokens"]),
    )
    yield Figure(work, STRUCTURED, "tokens", "≤ 1", [pair])
    say(f"Cut off: {own['unfinished']} answers here, {other['unfinished']} on stock")
    for text in own["unusual"]:
        say(f"With unusual tokens here: {text!r}")
    work = f"Answers with unusual tokens, of {own['varied']} extractions"
    pair = (len(own["unusual"]), len(other["unusual"]) + 1)
    yield Figure(work, f"{STRUCTURED}, plus one", "answers", "≤ 1", [pair])
