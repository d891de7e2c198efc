"""Generation, start and memory of a patched engine, against the stock CPU build."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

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
    pythons = [engine_env.install(release, stock=stock) for stock in (False, True)]
    say(f"Generating on {release.version}: the stock CPU build and ours in turn")
    for python in pythons:  # Fetches the model, and warms the disk cache.
        with ExitStack() as stack:
            Engine(python, stack).await_start()
    found: dict[str, Pairs] = defaultdict(list)
    for number in range(STARTS):
        with ExitStack() as stack:
            order = reversed(pythons) if number % 2 else pythons
            started = {python: Engine(python, stack) for python in order}
            ours, stock = (started[python] for python in pythons)
            # Both at once, so that the machine's slow moments reach them alike.
            with ThreadPoolExecutor() as threads:
                seconds, stocks = threads.map(Engine.await_start, (ours, stock))
            found["start"].append((seconds, stocks))
            _rounds(
                found, ours, stock, constraints=release.engine == "v1" or number < 2
            )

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


def _rounds(
    found: dict[str, Pairs], ours: Engine, stock: Engine, *, constraints: bool
) -> None:
    """Add one start's rounds to `found`.

    `constraints` is for where stock's are quick: 0.3.3 compiles one for seconds.
    """

    def compare(work: str, stocks_work: str, rounds: int = ROUNDS) -> None:
        sides = [(ours, work), (stock, stocks_work)]
        side_by_side(sides)  # warms up
        for _ in range(rounds):
            figure, stocks_figure = side_by_side(sides)
            found[work].append((figure, stocks_figure))

    compare("plain 1", "plain 1", 2 * ROUNDS)
    compare("plain 32", "plain 32")
    found["memory"].append((ours.ask("memory"), stock.ask("memory")))
    compare("one_spec", "plain 32")
    if constraints:
        compare("json", "json", 2)
        compare("new_schema", "new_schema", 2)
        found["refusal"].append((ours.ask("refusal"), COMPILE_LIMIT))
