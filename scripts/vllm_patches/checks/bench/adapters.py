"""What adapters' own rows cost: an engine that could serve them, and one that does."""

from contextlib import ExitStack
from functools import partial

from ...host.errors import say
from ...series.pin import Release
from ..engine_env import install
from .figures import STOCK, Figure, in_turn
from .turns import Engine, side_by_side

STARTS, ROUNDS, BATCHES = 4, 3, (1, 16)


def measure(release: Release) -> list[Figure]:
    """The figures against the stock CPU build, and against a plain adapter."""
    say("Generating with adapters: the stock CPU build and ours in turn")
    plain = {
        n: Figure(f"A plain adapter, batch {n}", STOCK, "tokens/s", "≥ 0.99")
        for n in BATCHES
    }
    memory = Figure("Peak memory with a plain adapter", STOCK, "MB", "≤ 1.01")
    work = "An adapter with 64 rows of its own, batch"
    own = {
        n: Figure(f"{work} {n}", "A plain adapter", "tokens/s", "≥ 0.95")
        for n in BATCHES
    }
    pythons = [install(release), install(release, stock=True)]
    for number in range(STARTS):
        order = -1 if number % 2 else 1
        with ExitStack() as stack:
            sides = [Engine(p, stack, "bench_adapters.py") for p in pythons[::order]]
            ours, stock = sides[::order]
            for side in sides:
                side.await_start()
            for n, figure in plain.items():
                works = [(ours, f"plain {n}"), (stock, f"plain {n}")]
                rounds = [side_by_side(works) for _ in range(ROUNDS + 1)]
                figure.pairs.extend((a, b) for a, b in rounds[1:])  # One warms up.
            memory.pairs.append((ours.ask("memory"), stock.ask("memory")))
            ours.ask("rows 1")  # It is loaded.
            for n, figure in own.items():
                asks = (partial(ours.ask, f"{kind} {n}") for kind in ("rows", "plain"))
                figure.pairs.extend(in_turn(next(asks), next(asks), ROUNDS))
    return [*plain.values(), memory, *own.values()]
