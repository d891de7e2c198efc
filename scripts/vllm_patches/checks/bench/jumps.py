"""Jump-forward on a small real model, against upstream's faster backend.

Four engines take turns: jump-forward on and off, and stock with each backend. Free
text is in tokens per second, as the sides may spell a key in different numbers of them.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from statistics import median

from ...host.errors import say
from ...series.pin import Release
from .. import engine_env
from .engines import measure_without_jumps
from .figures import STRUCTURED, Figure, Pairs, in_turn
from .turns import Engine, side_by_side

STARTS = 3
BACKENDS = ("xgrammar", "guidance")
_WORKS = {  # The engines that do it, and the rounds for each start.
    "extraction 1": (("on", *BACKENDS), 2),
    "extraction 16": (("on", *BACKENDS), 1),
    "free text": (("on", "off", *BACKENDS), 2),
}
_ROWS = [  # Our engine, its work, the row's title, the unit and the goal.
    ("on", "extraction 1", "Jump-forward: six short fields, batch 1", "s", "≥ 3"),
    ("on", "extraction 16", "Jump-forward: six short fields, batch 16", "s", "≥ 2"),
    ("on", "free text", "Jump-forward: mostly free text", "tokens/s", "≥ 0.98"),
    ("off", "free text", "Jump-forward off: mostly free text", "tokens/s", "≥ 0.99"),
]


def measure(release: Release) -> Iterator[Figure]:
    """The figures for time on the CPU model runner, and for steps on the GPU one."""
    ours, stock = (engine_env.install(release, stock=side) for side in (False, True))
    say("Extracting fields with and without jump-forward in turn")
    found: dict[tuple[str, str], list[float]] = defaultdict(list)
    contexts: Pairs = []
    for _ in range(STARTS):
        with ExitStack() as stack:
            engines = {}
            for mode in ("on", *BACKENDS, "off"):
                python = stock if mode in BACKENDS else ours
                engines[mode] = Engine(python, stack, "bench_jumps.py", mode)
                engines[mode].await_start()
            for work, (modes, rounds) in _WORKS.items():
                for _ in range(rounds):
                    figures = side_by_side([(engines[mode], work) for mode in modes])
                    for mode, figure in zip(modes, figures, strict=True):
                        found[mode, work].append(figure)
            long, short = (
                partial(engines["on"].ask, f"context {n}") for n in (2000, 200)
            )
            contexts += in_turn(long, short, 4)[1:]  # The first fills the prefix cache.

    for mode, work, title, unit, goal in _ROWS:
        backends = [found[each, work] for each in BACKENDS]
        faster = min(backends, key=median) if unit == "s" else max(backends, key=median)
        pairs = list(zip(found[mode, work], faster, strict=True))
        yield Figure(title, STRUCTURED, unit, goal, pairs)
    work = "A jump's own cost after 2,000 tokens"
    yield Figure(work, "After 200 tokens", "µs", "≤ 1.2", contexts)

    say("Counting steps under async scheduling")
    steps, stocks_steps = (
        engine_env.run_script(python, "demo_jumps.py", TRITON_INTERPRET="1")["steps"]
        for python in (ours, stock)
    )
    work = "Jump-forward: six short fields, GPU runner, async"
    yield Figure(work, STRUCTURED, "steps", "≤ 0.5", [(steps, stocks_steps)])
    yield measure_without_jumps(release)
