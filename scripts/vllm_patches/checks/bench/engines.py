"""Stock and patched engines, alive at once, that take turns step by step."""

import socket
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from ...host import paths, process
from ...host.errors import Failure, say
from ...series.pin import Release
from .. import engine_env
from .figures import Figure, Pairs

STARTS = 6
"""A process has its own luck with memory, so the rounds are spread over several."""
ROUNDS = 3
COMPILE_LIMIT = 5.0


class _Engine:
    """`scripts/inside/bench_engine.py`, in one environment."""

    def __init__(self, python: Path, stack: ExitStack) -> None:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        self._log = paths.CACHE / "logs" / f"bench-{python.parents[1].name}.log"
        self._log.parent.mkdir(parents=True, exist_ok=True)
        ours, theirs = socket.socketpair()
        script = paths.ROOT / "scripts" / "inside" / "bench_engine.py"
        start = time.perf_counter()
        with ours, theirs, self._log.open("wb") as log:
            self._stream = stack.enter_context(ours.makefile("rw"))
            child = process.started(
                [python, script, str(theirs.fileno())],
                cwd=folder,
                env=engine_env.environment(
                    VLLM_ENABLE_V1_MULTIPROCESSING="0", OUTLINES_CACHE_DIR=folder
                ),
                stdout=log,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
            )
            self._child = stack.enter_context(child)
        self.ask("first_token")
        self.seconds_to_start = time.perf_counter() - start

    def ask(self, work: str) -> float:
        """The work's figure, after all its steps."""
        while not (figure := self.step(work)):
            pass
        return figure

    def step(self, work: str) -> float:
        """Do one step of the work. Returns its figure after the last, and else 0."""
        try:
            print(work, file=self._stream, flush=True)
            return float(self._stream.readline())
        except (OSError, ValueError):
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(10)  # for its traceback
            raise Failure(f"The engine ended. See {paths.shown(self._log)}.") from None


def measure(release: Release) -> Iterator[Figure]:
    """The release's figures for generation, start and memory, against stock."""
    pythons = [engine_env.install(release, stock=stock) for stock in (False, True)]
    say(f"Generating with stock and patched {release.version} in turn")
    for python in pythons:  # Fetches the model, and warms the disk cache.
        with ExitStack() as stack:
            _Engine(python, stack)
    found: dict[str, Pairs] = defaultdict(list)
    for number in range(STARTS):
        with ExitStack() as stack:
            order = -1 if number % 2 else 1
            ours, stock = [_Engine(python, stack) for python in pythons[::order]][
                ::order
            ]
            found["start"].append((ours.seconds_to_start, stock.seconds_to_start))
            _rounds(
                found, ours, stock, constraints=release.engine == "v1" or number < 2
            )

    def figure(key: str, work: str, against: str, unit: str, **goal: float) -> Figure:
        return Figure(f"{release.version}: {work}", against, found[key], unit, **goal)

    for batch in (1, 32):
        work = f"no processors, batch {batch}"
        yield figure(f"plain {batch}", work, "Stock", "tokens/s", speed=0.99)
    yield figure("start", "engine start", "Stock", "s", at_most=1.02)
    yield figure("memory", "peak memory", "Stock", "MB", at_most=1.02)
    work = "one spec among 32 requests"
    yield figure("one_spec", work, "Stock, 32 plain", "tokens/s", speed=0.97)
    work = "`json_schema` on all 32"
    if release.engine == "v1":
        yield figure("json", work, "Stock `structured_outputs`", "tokens/s", speed=1)
        yield figure("refusal", "refusing a costly schema", "A limit", "s", at_most=1)
    else:
        yield figure("json", work, "Stock `guided_json`", "tokens/s", speed=1.2)
        work = "first token for a new schema"
        yield figure("new_schema", work, "Stock `guided_json`", "s", speed=20)


def _rounds(
    found: dict[str, Pairs], ours: _Engine, stock: _Engine, *, constraints: bool
) -> None:
    """Add one start's rounds to `found`.

    `constraints` is for where stock's are quick: 0.3.3 compiles one for seconds.
    """

    def compare(work: str, stocks_work: str, rounds: int = ROUNDS) -> None:
        sides = [(ours, work), (stock, stocks_work)]
        _side_by_side(sides)  # warms up
        found[work] += [_side_by_side(sides) for _ in range(rounds)]

    compare("plain 1", "plain 1", 2 * ROUNDS)
    compare("plain 32", "plain 32")
    found["memory"].append((ours.ask("memory"), stock.ask("memory")))
    compare("one_spec", "plain 32")
    if constraints:
        compare("json", "json", 2)
        compare("new_schema", "new_schema", 2)
        found["refusal"].append((ours.ask("refusal"), COMPILE_LIMIT))


def _side_by_side(sides: list[tuple[_Engine, str]]) -> tuple[float, float]:
    """Both sides' figures.

    A step each in turn, so that the machine's slow moments reach both alike.
    """
    figures = [0.0, 0.0]
    while not all(figures):
        for place, (side, work) in enumerate(sides):
            figures[place] = figures[place] or side.step(work)
    return figures[0], figures[1]
