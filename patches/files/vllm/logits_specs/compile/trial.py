# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Tries a constraint out before its request is admitted.

A few bytes of regex or schema can take minutes and gigabytes to compile, in native
code that no thread can interrupt. So it is tried in another process first.
"""

import pickle
import socket
import subprocess
import sys
import threading
import weakref
from concurrent.futures import Future
from pathlib import Path

from cachetools import LRUCache

from ..spec import LogitsSpecError
from ..vocabulary import Vocabulary
from .constraint import Constraint, Library

MAX_COMPILE_SECONDS = 3.0
"""For all constraints of a request together."""
_MAX_REMEMBERED = 4096
_MAX_START_SECONDS = 60.0


class TrialCompiler:
    """Safe to call from several threads, whose checks run side by side."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._cost: LRUCache[bytes, float] = LRUCache(_MAX_REMEMBERED)
        self._running: dict[bytes, Future[float]] = {}
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._process_lock = threading.Lock()

    def check(self, constraint: Constraint, seconds: float) -> float:
        """What is left of `seconds` after compiling the constraint.

        Raises `LogitsSpecError` if it is wrong or takes longer. A known constraint is
        charged too, as the worker may have to compile it again.
        """
        key = constraint.key
        ours: Future[float] = Future()
        with self._lock:
            cost = self._cost.get(key)
            trial = self._running.setdefault(key, ours) if cost is None else None
        if trial is ours:
            try:
                ours.set_result(self._run_trial(constraint, seconds))
            except BaseException as e:  # Those who wait for it get the same answer.
                ours.set_exception(e)
            with self._lock:
                del self._running[key]
                if ours.exception() is None:
                    self._cost[key] = ours.result()
        if cost is None:
            assert trial is not None
            cost = trial.result()
        if cost > seconds:
            raise _too_costly(constraint)
        return seconds - cost

    def _run_trial(self, constraint: Constraint, seconds: float) -> float:
        """The processor time that compiling took."""
        try:
            with self._submit(constraint.library) as job, job.makefile("rwb") as stream:
                pickle.dump((constraint, max(seconds, 0.001)), stream)
                stream.flush()
                answer = pickle.load(stream)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise _too_costly(constraint) from None
        if isinstance(answer, str):
            raise LogitsSpecError(answer)
        return float(answer)

    def _submit(self, library: Library) -> socket.socket:
        """A connection to a new child of the trial process, which starts if need be."""
        ours, theirs = socket.socketpair()
        with theirs, self._process_lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            socket.send_fds(self._jobs, [library.encode()], [theirs.fileno()])
        ours.settimeout(_MAX_START_SECONDS)
        return ours

    def _start(self) -> None:
        table = self._vocabulary.table
        self._jobs, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        script = Path(__file__).with_name("trial_main.py")
        with theirs:
            self._process = process = subprocess.Popen(
                [sys.executable, "-I", script, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the engine; it ends with that.
            )
        weakref.finalize(self, _stop, process, self._jobs)
        assert process.stdin is not None
        with process.stdin as stdin:
            pickle.dump(sys.path, stdin)
            pickle.dump(table, stdin)


def _too_costly(constraint: Constraint) -> LogitsSpecError:
    return LogitsSpecError(
        f"the {constraint.kind} is too costly to compile: a request's constraints get "
        f"{MAX_COMPILE_SECONDS:g} s and 2 GiB. Simplify it or lower its repetition "
        "counts. If the host was overloaded, try again"
    )


def _stop(process: "subprocess.Popen[bytes]", jobs: socket.socket) -> None:
    jobs.close()
    process.kill()
    process.wait()
