# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The engine's side of the trial process, whose children do the compiling."""

import inspect
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from vllm.limits.settings import COMPILE_MIB

from ..waiting import Overloaded
from .children import Answer, Job, JobCompiler

_MAX_START_SECONDS = 60.0
_MAX_IDLE = 2
_MAX_ASLEEP_SECONDS = 3.0


class Child:
    """A process that compiles one job at a time, with one library."""

    def __init__(self, library: str, connection: Connection) -> None:
        self.library = library
        self.is_spent = False
        self._connection = connection
        if not connection.poll(_MAX_START_SECONDS):
            raise TimeoutError("the trial process does not answer")
        try:
            self._process = psutil.Process(connection.recv())
        except psutil.Error as e:
            raise OSError(str(e)) from None
        self._seconds_before = 0.0
        self._awake_at, self._seconds_then = time.monotonic(), 0.0

    def is_ready(self) -> bool:
        """Whether an idle child is still alive: it sends nothing unless it ends."""
        return not self._connection.poll()

    def start(self, job: Job, seconds: float) -> None:
        """Have it compile the job, for at most that much processor time."""
        self._seconds_before += self.seconds_used()
        self._connection.send((job, seconds))
        self._awake_at = time.monotonic()

    def answer(self, timeout: float) -> Answer | None:
        """The job's outcome, or None if it is still running after `timeout`.

        Raises `Overloaded` if something else ended the child, as the kernel does when
        the host is out of memory, or if it hangs.
        """
        if not self._connection.poll(timeout):
            if self._hangs():
                raise Overloaded(
                    "its trial hangs, as a compiler does that cannot start a thread. "
                    f"Try again later, {COMPILE_MIB.remedy}"
                )
            return None
        answer: Answer | int = self._connection.recv()
        if isinstance(answer, int):
            raise Overloaded(
                f"its trial ended with status {answer}, so the host may be out of "
                "memory. Try again later"
            )
        self.is_spent = answer.ran_out_of is not None
        return answer

    def seconds_used(self) -> float:
        """The job's processor time so far; 0 if the child has just ended."""
        try:
            return float(sum(self._process.cpu_times()[:2])) - self._seconds_before
        except psutil.NoSuchProcess:
            return 0.0

    def end(self) -> None:
        with suppress(psutil.Error, OSError):  # Then its own timer ends it.
            self._process.kill()
        self._connection.close()

    def _hangs(self) -> bool:
        """Whether it has long been asleep, so that its own timer will never end it."""
        seconds = self.seconds_used()
        if seconds != self._seconds_then or not self._is_asleep():
            self._awake_at, self._seconds_then = time.monotonic(), seconds
        return time.monotonic() - self._awake_at > _MAX_ASLEEP_SECONDS

    def _is_asleep(self) -> bool:
        """Whether none of its threads is even waiting for a processor."""
        try:
            threads = (psutil.Process(each.id) for each in self._process.threads())
            return all(each.status() == psutil.STATUS_SLEEPING for each in threads)
        except psutil.Error:
            return False


class TrialProcess:
    """The process that forks the children. Safe to use from any thread.

    It starts when it is first needed, and again if it has ended.
    """

    def __init__(self, make_compiler: Callable[[], JobCompiler]) -> None:
        self._make_compiler = make_compiler
        self._process: subprocess.Popen[bytes] | None = None
        self._idle: defaultdict[str, list[Child]] = defaultdict(list)
        self._lock = threading.Lock()

    def start(self, job: Job, seconds: float) -> Child:
        """A child that has begun the job. Raises `OSError` if resources are short."""
        child = self._idle_child(job.library) or self._new_child(job.library)
        child.start(job, seconds)
        return child

    def warm_up(self, library: str) -> None:
        """Have a child wait for the library's first job. Raises as `start` does."""
        self.keep(self._new_child(library))

    def keep(self, child: Child) -> None:
        """Take back a child that has answered. Its caches speed up the next job."""
        with self._lock:
            if not child.is_spent and len(self._idle[child.library]) < _MAX_IDLE:
                return self._idle[child.library].append(child)
        child.end()

    def _idle_child(self, library: str) -> Child | None:
        with self._lock:
            while self._idle[library]:
                if (child := self._idle[library].pop()).is_ready():
                    return child
                child.end()
        return None

    def _new_child(self, library: str) -> Child:
        ours, theirs = socket.socketpair()
        with ours, theirs, self._lock:
            if self._process is None or self._process.poll() is not None:
                self._spawn()
            socket.send_fds(self._orders, [library.encode()], [theirs.fileno()])
            connection = Connection(ours.detach())
        return Child(library, connection)

    def _spawn(self) -> None:
        compiler = self._make_compiler()
        self._orders, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        script = Path(__file__).with_name("trial_start.py")
        with theirs:
            self._process = process = subprocess.Popen(
                [sys.executable, "-I", script, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the engine; it ends with that.
            )
        weakref.finalize(self, _stop, process, self._orders)
        assert process.stdin is not None
        with process.stdin as stdin:
            vllm_folder = Path(inspect.getfile(sys.modules["vllm"])).parents[1]
            pickle.dump((str(vllm_folder), sys.path), stdin)
            pickle.dump((compiler, int(COMPILE_MIB.value * 2**20)), stdin)


def _stop(process: "subprocess.Popen[bytes]", orders: socket.socket) -> None:
    orders.close()
    process.kill()
    process.wait()
