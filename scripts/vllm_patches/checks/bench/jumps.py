"""Jump-forward on a small real model, against stock's faster backend."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from statistics import median

from ...host.errors import say
from ...series.pin import Release
from .. import engine_env
from .figures import Figure, in_turn
from .turns import Engine, side_by_side

STARTS, ROUNDS = 3, 3
BACKENDS = ("xgrammar", "guidance")
_STOCK = "Stock `structured_outputs`"
_ROWS = [  # Our engine, its work, the row's title, the unit and the goal.
    ("on", "extraction 1", "Jump-forward: six short fields, batch 1", "s", 3),
    ("on", "extraction 16", "Jump-forward: six short fields, batch 16", "s", 2),
    ("on", "free text", "Jump-forward: mostly free text", "tokens/s", 0.98),
    ("on", "plain", "Jump-forward: no constraints", "tokens/s", 0.99),
    ("off", "extraction 1", "Jump-forward off: six short fields", "s", 0.99),
]


def measure(release: Release) -> Iterator[Figure]:
    """The figures for time on the CPU model runner, and for steps on the GPU one."""
    ours, stock = (engine_env.install(release, stock=side) for side in (False, True))
    say("Extracting fields with and without jump-forward in turn")
    rounds: list[list[list[float]]] = [[] for _ in _ROWS]
    contexts = []
    for _ in range(STARTS):
        with ExitStack() as stack:
            engines = {
                mode: Engine(
                    stock if mode in BACKENDS else ours, stack, "bench_jumps.py", mode
                )
                for mode in ("on", *BACKENDS, "off")
            }
            for (mode, work, *_), found in zip(_ROWS, rounds, strict=True):
                sides = [(engines[each], work) for each in (mode, *BACKENDS)]
                found += [side_by_side(sides) for _ in range(ROUNDS + 1)][1:]
            long, short = (
                partial(engines["on"].ask, f"context {n}") for n in (2000, 200)
            )
            contexts += in_turn(long, short, ROUNDS + 1)[1:]

    for (_, work, title, unit, goal), found in zip(_ROWS, rounds, strict=True):
        own, *backends = zip(*found, strict=True)
        faster = (min if unit == "s" else max)(backends, key=median)
        against = "Stock" if work == "plain" else _STOCK
        yield Figure(
            title, against, list(zip(own, faster, strict=True)), unit, speed=goal
        )
    work = "A jump's own cost after 2,000 tokens"
    yield Figure(work, "200 tokens", contexts, "µs", at_most=1.2)

    say("Counting steps under async scheduling")
    steps, stocks_steps = (
        engine_env.run_script(python, "demo_jumps.py", TRITON_INTERPRET="1")["steps"]
        for python in (ours, stock)
    )
    work = "Jump-forward: six short fields, GPU runner, async"
    yield Figure(work, _STOCK, [(steps, stocks_steps)], "steps", at_most=0.5)
