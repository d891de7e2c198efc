"""Stock and patched engines, alive at once, that take turns at short pieces of work."""

import socket
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from .. import engine, process, project
from ..errors import Failure, say
from ..pin import Release
from .figures import Figure, Pairs, in_turn

STARTS = 8
"""A process has its own luck with memory, so the rounds are spread over several."""
ROUNDS = 6
COMPILE_LIMIT = 5.0


class _Engine:
    """`scripts/inside/bench_engine.py`, which answers each line with a number."""

    def __init__(self, python: Path, stack: ExitStack) -> None:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        self._log = project.CACHE / "logs" / f"bench-{python.parents[1].name}.log"
        self._log.parent.mkdir(parents=True, exist_ok=True)
        ours, theirs = socket.socketpair()
        script = project.ROOT / "scripts" / "inside" / "bench_engine.py"
        start = time.perf_counter()
        with ours, theirs, self._log.open("wb") as log:
            self._stream = stack.enter_context(ours.makefile("rw"))
            child = process.started(
                [python, script, str(theirs.fileno())],
                cwd=folder,
                env=engine.environment(
                    VLLM_ENABLE_V1_MULTIPROCESSING="0", OUTLINES_CACHE_DIR=folder
                ),
                stdout=log,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
            )
            stack.enter_context(child)
        self.ask("first_token")
        self.seconds_to_start = time.perf_counter() - start

    def ask(self, work: str) -> float:
        try:
            print(work, file=self._stream, flush=True)
            return float(self._stream.readline())
        except (OSError, ValueError):
            raise Failure(
                f"The engine ended. See {project.shown(self._log)}."
            ) from None


def measure(release: Release) -> Iterator[Figure]:
    pythons = [engine.install(release, stock=stock) for stock in (False, True)]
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
            _rounds(found, ours, stock, constraints=release.is_v1 or number < 2)

    def figure(key: str, work: str, against: str, unit: str, **goal: float) -> Figure:
        return Figure(f"{release.version}: {work}", against, found[key], unit, **goal)

    for batch in (1, 32):
        work = f"no processors, batch {batch}"
        yield figure(f"plain {batch}", work, "Stock", "tokens/s", speed=0.99)
    yield figure("start", "engine start", "Stock", "s", at_most=1.02)
    yield figure("memory", "peak memory", "Stock", "MB", at_most=1.02)
    work = "one spec among 32 requests"
    yield figure("one_spec", work, "32 plain", "tokens/s", speed=0.97)
    work = "`json_schema` on all 32"
    if release.is_v1:
        yield figure("json", work, "Stock `structured_outputs`", "tokens/s", speed=0.95)
        yield figure("refusal", "refusing a costly schema", "A limit", "s", at_most=1)
    else:
        yield figure("json", work, "Stock `guided_json`", "tokens/s", speed=1.2)
        work = "first token for a new schema"
        yield figure("new_schema", work, "Stock `guided_json`", "s", speed=20)


def _rounds(
    found: dict[str, Pairs], ours: _Engine, stock: _Engine, *, constraints: bool
) -> None:
    """`constraints` is for where stock's are quick: 0.3.3 compiles one for seconds."""

    def compare(work: str, other: _Engine, its_work: str, rounds: int) -> None:
        sides = partial(ours.ask, work), partial(other.ask, its_work)
        in_turn(*sides, 1)  # warms up
        found[work] += in_turn(*sides, rounds)

    for work in ("plain 1", "plain 32"):
        compare(work, stock, work, ROUNDS)
    found["memory"].append((ours.ask("memory"), stock.ask("memory")))
    compare("one_spec", ours, "plain 32", ROUNDS)
    if constraints:
        compare("json", stock, "json", 2)
        compare("new_schema", stock, "new_schema", 2)
        found["refusal"].append((ours.ask("refusal"), COMPILE_LIMIT))
