"""Generation, start and memory of a patched engine, against the stock CPU build.

Both engines start at the same time, and then take turns step by step.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ...host.errors import say
from ...series.pin import Release
from ..engine_env import install
from .figures import STOCK, STRUCTURED, Figure, Pairs
from .turns import Engine, side_by_side

STARTS = 6
"""A process has its own luck with memory, so the rounds are spread over several."""
V0_CONSTRAINT_STARTS = 2
"""Fewer, as stock 0.3.3 compiles a constraint for seconds."""
SHORT_COMPILES = {"VLLM_MAX_SPEC_COMPILE_SECONDS": "3"}
"""With the default, a refusal would take half a minute."""


def measure(release: Release) -> list[Figure]:
    """The release's figures for generation, start and memory."""
    say(f"Generating on {release.version}: the stock CPU build and ours in turn")
    v1, guided = release.engine == "v1", f"{STOCK}, `guided_json`"
    against, goal = (STRUCTURED, "≥ 1") if v1 else (guided, "≥ 1.2")
    figures = [
        one := Figure("No processors, batch 1", STOCK, "tokens/s", "≥ 0.99"),
        many := Figure("No processors, batch 32", STOCK, "tokens/s", "≥ 0.99"),
        start := Figure("Engine start", STOCK, "s", "≤ 1.02"),
        memory := Figure("Peak memory", STOCK, "MB", "≤ 1.02"),
        spec := Figure(
            "One spec among 32 requests", f"{STOCK}, no spec", "tokens/s", "≥ 0.97"
        ),
        json := Figure("`json_schema` on all 32", against, "tokens/s", goal),
        refusal := Figure(
            "Refusing a costly schema, given 3 s to compile", "A limit", "s", "≤ 1"
        ),
        new := Figure("First token for a new schema", guided, "s", "≥ 20"),
    ]
    pythons = _warmed(release)
    for number in range(STARTS):
        with _started(pythons, number) as (sides, seconds):
            ours, stock = sides
            start.pairs.append(seconds)
            one.pairs.extend(_compare(sides, 6, "plain 1"))
            many.pairs.extend(_compare(sides, 3, "plain 32"))
            memory.pairs.append((ours.ask("memory"), stock.ask("memory")))
            spec.pairs.extend(_compare(sides, 3, "one_spec", "plain 32"))
            if v1:
                json.pairs.extend(_compare(sides, 2, "json"))
                refusal.pairs.append((ours.ask("refusal"), 5.0))
            elif number < V0_CONSTRAINT_STARTS:
                json.pairs.extend(_compare(sides, 2, "json"))
                new.pairs.extend(_compare(sides, 2, "new_schema"))
    return [figure for figure in figures if figure.pairs]


def measure_without_jumps(release: Release) -> Figure:
    """The figure for requests without constraints, on an engine with jump-forward.

    It uses this suite's model: on SmolLM2, two stock engines can differ by 3%.
    """
    say("Generating without constraints: the stock CPU build and jump-forward in turn")
    figure = Figure("Jump-forward: no constraints", STOCK, "tokens/s", "≥ 0.99")
    pythons = _warmed(release)
    for number in range(STARTS):
        with _started(pythons, number, "jump_forward") as (sides, _):
            figure.pairs.extend(_compare(sides, 6, "plain 1"))
    return figure


def _warmed(release: Release) -> list[Path]:
    """Our Python and stock's. A first start fetches the model and warms the caches."""
    pythons = [install(release), install(release, stock=True)]
    for python in pythons:
        with ExitStack() as stack:
            Engine(python, stack, "bench_engine.py").await_start()
    return pythons


@contextmanager
def _started(
    pythons: list[Path], number: int, *our_options: str
) -> Iterator[tuple[list[Engine], tuple[float, float]]]:
    """Our engine and stock's for the start of that number, and each one's seconds."""
    commands = [(pythons[0], our_options), (pythons[1], ())]
    order = -1 if number % 2 else 1
    with ExitStack() as stack:
        sides = [
            Engine(python, stack, "bench_engine.py", *options, **SHORT_COMPILES)
            for python, options in commands[::order]
        ][::order]
        # Both at once, so that the machine's slow moments reach them alike.
        with ThreadPoolExecutor() as threads:
            ours, stocks = threads.map(Engine.await_start, sides)
        yield sides, (ours, stocks)


def _compare(sides: list[Engine], rounds: int, work: str, stocks: str = "") -> Pairs:
    """The two sides' figures in each round, after one that warms up."""
    works = [(sides[0], work), (sides[1], stocks or work)]
    return [(a, b) for a, b in (side_by_side(works) for _ in range(rounds + 1))][1:]
