"""Engines that are alive at once, and take turns step by step."""

import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from ...host import paths, process
from ...host.errors import Failure
from .. import engine_env


class Engine:
    """A script of `scripts/inside/` that answers as `bench_engine.py` does.

    It starts in the background, so `await_start` comes before any work.
    """

    def __init__(
        self, python: Path, stack: ExitStack, script: str, *args: str, **variables: str
    ) -> None:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        name = "-".join(["bench", python.parents[1].name, *args])
        self._log = process.log_file(name)
        ours, theirs = socket.socketpair()
        path = paths.ROOT / "scripts" / "inside" / script
        own = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OUTLINES_CACHE_DIR": folder}
        self._began = time.perf_counter()
        with ours, theirs, self._log.open("wb") as log:
            self._stream = stack.enter_context(ours.makefile("rw"))
            child = process.started(
                [python, path, str(theirs.fileno()), *args],
                cwd=folder,
                env=engine_env.environment(**own | variables),
                stdout=log,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
            )
            self._child = stack.enter_context(child)

    def await_start(self) -> float:
        """The seconds from its launch to its first token."""
        self.ask("first_token")
        return time.perf_counter() - self._began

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


def side_by_side(sides: list[tuple[Engine, str]]) -> list[float]:
    """Each side's figure.

    A step each in turn, so that the machine's slow moments reach all alike.
    """
    figures = [0.0] * len(sides)
    while not all(figures):
        for place, (side, work) in enumerate(sides):
            figures[place] = figures[place] or side.step(work)
    return figures
