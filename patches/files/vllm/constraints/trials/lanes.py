# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Tries a constraint out before its request is admitted.

A few bytes of regex or schema can take minutes and gigabytes to compile, in native
code that no thread can interrupt. So it is tried in another process first.

Every trial starts in the quick lane, and moves to the slow one if it is not done at
once. So costly constraints wait for each other, and cheap ones for nobody.
"""

import os
import threading
import time
from collections.abc import Callable, Sized
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from cachetools import LRUCache, TTLCache

from vllm.limits.settings import COMPILE_MIB, Limit

from ..errors import LogitsSpecError
from ..waiting import Check, Overloaded
from . import compile_metrics as metrics
from .children import Answer, Job, JobCompiler
from .process import Child, TrialProcess

QUICK_SECONDS = 0.1
MAX_SLOW_WAITING = 64
MAX_REMEMBERED_BYTES = 64 << 20
_QUICK_PLACES = 8
_SLOW_PLACES = min(16, max(4, (os.cpu_count() or 1) // 4))
_MAX_UNDER_WAY = 4096
_MAX_WAIT_SECONDS = 60.0
"""The longest wall-clock time that a trial may wait to run in the slow lane."""

_Key = tuple[bytes, float]
"""A job's key, and the seconds that it may take."""


class TooCostly(LogitsSpecError):
    """The trial ran out of time, memory or stack."""


@dataclass
class _Trial:
    job: Job
    limit: Limit
    source: str | None
    answer: Future[Answer] = field(default_factory=Future)
    num_waiting: int = 0
    since: float = field(default_factory=time.monotonic)


class Trials:
    """Runs trials and remembers their answers.

    It is thread-safe, and callers with the same job share one trial.
    """

    def __init__(
        self, make_compiler: Callable[[], JobCompiler], model_name: str
    ) -> None:
        self._process = TrialProcess(make_compiler)
        self.model_name = model_name
        self._passed: LRUCache[_Key, Answer] = LRUCache(
            MAX_REMEMBERED_BYTES, getsizeof=lambda answer: size_in_cache(answer.result)
        )
        # Not for ever, as processor time varies a little from run to run.
        self._failed: TTLCache[_Key, Answer] = TTLCache(4096, ttl=3600)
        self._under_way: dict[_Key, _Trial] = {}
        self._num_slow = 0
        self._lock = threading.Lock()
        self._quick = ThreadPoolExecutor(_QUICK_PLACES, "quick_trial")
        self._slow = ThreadPoolExecutor(_SLOW_PLACES, "slow_trial")

    def answer_to(self, job: Job, limit: Limit, source: str | None) -> Check[Answer]:
        """A check that gives the job's compile time, or what is wrong with the job.

        `source` is the field that has brought it, if it counts in the metrics. Raises
        `TooCostly` or `Overloaded`. The trial is stopped once every check that waits
        for it has been closed.
        """
        key, trial = (job.key, limit.value), None
        with self._lock:
            answer = self._passed.get(key) or self._failed.get(key)
            self.count_query(source, answer is not None or key in self._under_way)
            if answer is None:
                if key not in self._under_way:
                    self._under_way[key] = self._begin(_Trial(job, limit, source))
                trial = self._under_way[key]
                trial.num_waiting += 1
        if trial:
            try:
                yield trial.answer
                answer = trial.answer.result()
            finally:
                with self._lock:
                    trial.num_waiting -= 1
                    if not trial.num_waiting:
                        del self._under_way[key]
        assert answer is not None
        if answer.ran_out_of == "time":
            raise too_slow(job, limit)
        if answer.ran_out_of:
            raise _too_large(job, answer)
        return answer

    def warm_up(self, library: str) -> Future[None]:
        """A future that ends once the library is ready for its first job.

        Nobody need wait for it: if it fails, that job tries again.
        """
        return self._quick.submit(self._process.warm_up, library)

    def count_query(self, source: str | None, is_hit: bool) -> None:
        """Note in the metrics that a request brought a constraint."""
        if source:
            metrics.CACHE_QUERIES.labels(self.model_name, source).inc()
            metrics.CACHE_HITS.labels(self.model_name, source).inc(is_hit)

    def _begin(self, trial: _Trial) -> _Trial:
        if len(self._under_way) >= _MAX_UNDER_WAY:
            raise _busy()
        try:
            self._quick.submit(self._run_quickly, trial)
        except RuntimeError as e:
            raise Overloaded(f"no thread is left: {e}. Try again later") from None
        return trial

    def _run_quickly(self, trial: _Trial) -> None:
        child = None
        try:
            child = self._start(trial)
            if self._wait_for(trial, child, QUICK_SECONDS):
                return self._process.keep(child)
            with self._lock:
                if self._num_slow >= _SLOW_PLACES + MAX_SLOW_WAITING:
                    raise _busy()
                if self._num_slow >= _SLOW_PLACES:
                    child.end()  # It starts again at its turn, and holds no memory.
                    child = None
                self._slow.submit(self._run_slowly, trial, child)
                self._num_slow += 1
        except BaseException as e:
            self._give_up(trial, child, e)

    def _run_slowly(self, trial: _Trial, child: Child | None) -> None:
        try:
            child = child or self._start(trial)
            self._wait_for(trial, child)
            child.end()
        except BaseException as e:
            self._give_up(trial, child, e)
        finally:
            with self._lock:
                self._num_slow -= 1

    def _start(self, trial: _Trial) -> Child:
        with self._lock:  # Which the first to wait holds until it is counted.
            if not trial.num_waiting:
                raise CancelledError
        if time.monotonic() - trial.since > _MAX_WAIT_SECONDS:
            raise _busy()
        return self._process.start(trial.job, trial.limit.value)

    def _wait_for(
        self, trial: _Trial, child: Child, until: float | None = None
    ) -> bool:
        """Wait for the trial to end; False if it uses `until` CPU seconds first."""
        deadline = time.monotonic() + _MAX_WAIT_SECONDS + 10 * trial.limit.value
        while (answer := child.answer(timeout=QUICK_SECONDS / 4)) is None:
            if not trial.num_waiting or not threading.main_thread().is_alive():
                raise CancelledError
            if time.monotonic() > deadline:
                raise Overloaded("the host has no processor time left. Try again later")
            if until is not None and child.seconds_used() > until:
                return False
        seconds = min(answer.seconds, trial.limit.value)
        if trial.source:
            labels = self.model_name, trial.source
            metrics.COMPILE_SECONDS.labels(*labels).observe(seconds)
        has_passed = answer.error is None and not answer.ran_out_of
        with self._lock:
            known = self._passed if has_passed else self._failed
            known[trial.job.key, trial.limit.value] = answer
        trial.answer.set_result(answer)
        return True

    def _give_up(self, trial: _Trial, child: Child | None, e: BaseException) -> None:
        if child:
            child.end()
        if isinstance(e, OSError | EOFError | MemoryError | RuntimeError):
            cause = f"{type(e).__name__}: {e}"
            if not isinstance(e, Overloaded):
                e = Overloaded(f"the server cannot try it ({cause}). Try again later")
        if not trial.answer.done():
            trial.answer.set_exception(e)


def too_slow(job: Job, limit: Limit) -> TooCostly:
    """The error for a job that takes its request past the time limit."""
    return TooCostly(
        f"the {job.kind} is too costly to compile: a request's constraints get {limit} "
        f"s of processor time. Simplify it, lower its repetition counts, {limit.remedy}"
    )


def size_in_cache(*parts: Sized) -> int:
    """An entry's rough bytes; at least 16 KiB, to bound the number of entries."""
    size = sum(len(part) + 56 for part in parts)
    return min(max(size, 16 << 10), MAX_REMEMBERED_BYTES)


def _busy() -> Overloaded:
    return Overloaded("the server is busy with other constraints. Try again later")


def _too_large(job: Job, answer: Answer) -> TooCostly:
    if answer.ran_out_of == "memory":
        cause = f"it needs over {COMPILE_MIB} MiB. Simplify it, {COMPILE_MIB.remedy}"
    else:
        cause = "it overflows the compiler's stack. Shorten its chains of references"
    return TooCostly(f"the {job.kind} is too costly to compile: {cause}")
