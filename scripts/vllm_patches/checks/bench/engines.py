"""Generation, start and memory of a patched engine, against the stock CPU build."""

from collections import defaultdict
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from ...host.errors import say
from ...series.pin import Release
from .. import engine_env
from .figures import STOCK, Figure, Pairs
from .turns import Engine, side_by_side

STARTS = 6
"""A process has its own luck with memory, so the rounds are spread over several."""
ROUNDS = 3
COMPILE_LIMIT = 5.0


def measure(release: Release) -> Iterator[Figure]:
    """The release's figures for generation, start and memory."""
    say(f"Generating on {release.version}: the stock CPU build and ours in turn")
    found: dict[str, Pairs] = defaultdict(list)
    with closing(_starts(release)) as starts:
        for number, (sides, seconds) in enumerate(starts):
            found["start"].append(seconds)
            _rounds(found, *sides, constraints=release.engine == "v1" or number < 2)

    def figure(key: str, work: str, against: str, unit: str, **goal: float) -> Figure:
        return Figure(f"{release.version}: {work}", against, found[key], unit, **goal)

    for batch in (1, 32):
        work = f"no processors, batch {batch}"
        yield figure(f"plain {batch}", work, STOCK, "tokens/s", speed=0.99)
    yield figure("start", "engine start", STOCK, "s", at_most=1.02)
    yield figure("memory", "peak memory", STOCK, "MB", at_most=1.02)
    work = "one spec among 32 requests"
    yield figure("one_spec", work, f"{STOCK}, no spec", "tokens/s", speed=0.97)
    work = "`json_schema` on all 32"
    if release.engine == "v1":
        against = f"{STOCK}, `structured_outputs`"
        yield figure("json", work, against, "tokens/s", speed=1)
        yield figure("refusal", "refusing a costly schema", "A limit", "s", at_most=1)
    else:
        against = f"{STOCK}, `guided_json`"
        yield figure("json", work, against, "tokens/s", speed=1.2)
        work = "first token for a new schema"
        yield figure("new_schema", work, against, "s", speed=20)


def measure_without_jumps(release: Release) -> Iterator[Figure]:
    """The figure for requests without constraints, on an engine with jump-forward."""
    say("Generating without constraints: the stock CPU build and jump-forward in turn")
    pairs: Pairs = []
    with closing(_starts(release, "jump_forward")) as starts:
        for (ours, stock), _ in starts:
            pairs += _compare(ours, "plain 1", stock, "plain 1", 2 * ROUNDS)
    yield Figure("Jump-forward: no constraints", STOCK, pairs, "tokens/s", speed=0.99)


def _starts(
    release: Release, *our_options: str
) -> Generator[tuple[tuple[Engine, Engine], tuple[float, float]], None, None]:
    """Our engine and stock's, anew for each start, and the seconds that each took."""
    pythons = [engine_env.install(release, stock=stock) for stock in (False, True)]
    for python in pythons:  # Fetches the model, and warms the disk cache.
        with ExitStack() as stack:
            Engine(python, stack).await_start()
    options = {pythons[0]: our_options, pythons[1]: ()}
    for number in range(STARTS):
        with ExitStack() as stack:
            started = {
                python: Engine(python, stack, "bench_engine.py", *options[python])
                for python in (reversed(pythons) if number % 2 else pythons)
            }
            ours, stock = (started[python] for python in pythons)
            # Both at once, so that the machine's slow moments reach them alike.
            with ThreadPoolExecutor() as threads:
                seconds, stocks = threads.map(Engine.await_start, (ours, stock))
            yield (ours, stock), (seconds, stocks)


def _compare(
    ours: Engine, work: str, stock: Engine, stocks_work: str, rounds: int
) -> Pairs:
    """The two sides' figures in each round, after one that warms up."""
    sides = [(ours, work), (stock, stocks_work)]
    side_by_side(sides)
    return [(a, b) for a, b in (side_by_side(sides) for _ in range(rounds))]


def _rounds(
    found: dict[str, Pairs], ours: Engine, stock: Engine, *, constraints: bool
) -> None:
    """Add one start's rounds to `found`.

    `constraints` is for where stock's are quick: 0.3.3 compiles one for seconds.
    """

    def compare(work: str, stocks_work: str, rounds: int = ROUNDS) -> None:
        found[work] += _compare(ours, work, stock, stocks_work, rounds)

    compare("plain 1", "plain 1", 2 * ROUNDS)
    compare("plain 32", "plain 32")
    found["memory"].append((ours.ask("memory"), stock.ask("memory")))
    compare("one_spec", "plain 32")
    if constraints:
        compare("json", "json", 2)
        compare("new_schema", "new_schema", 2)
        found["refusal"].append((ours.ask("refusal"), COMPILE_LIMIT))
