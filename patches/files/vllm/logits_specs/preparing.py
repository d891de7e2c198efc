# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs factories' `prepare_spec` in the front end, once for each distinct input."""

import json
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from cachetools import LRUCache

from vllm.constraints.errors import LogitsSpecError, shorten
from vllm.constraints.plain_data import to_json
from vllm.constraints.waiting import Check
from vllm.limits.settings import PROCESSOR_SECONDS

from .registry import Registry
from .spec import LogitsSpec

logger = logging.getLogger(__name__)

MAX_PREPARED_BYTES = 16 << 20
"""Of what one call of `prepare_spec` returns, as compact JSON."""


class Preparer:
    """Safe to call from several threads.

    Each factory has one thread, so its calls never overlap, and a slow one holds up
    only its own requests. Unlike a pool's, that thread cannot hold up the exit.
    """

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._queues: dict[str, deque[tuple[object, Callable[[], object]]]] = {}
        """For each factory whose thread runs, the keys and calls that wait for it."""
        # Small ones count as 16 KiB, to bound their number.
        self._done: LRUCache[object, bytes] = LRUCache(
            4 * MAX_PREPARED_BYTES, getsizeof=lambda data: max(len(data), 16 << 10)
        )
        self._pending: dict[object, Future[bytes]] = {}
        self._lock = threading.Lock()

    def prepare(self, spec: LogitsSpec) -> Check[bytes]:
        """A check that gives the `prepared` of a user's `CheckedSpec`.

        Raises `LogitsSpecError` if the factory refuses the arguments.
        """
        data = b"null"
        if found := self._registry.preparation(spec):
            key, call = (spec.name, found.key), found.call
            with self._lock:
                if (known := self._done.get(key)) is None and key not in self._pending:
                    self._queue_of(spec.name).append((key, call))
                    self._pending[key] = Future()
                pending = self._pending.get(key)
            if known is None:
                assert pending is not None
                yield pending
                known = pending.result()
            data = known
        is_batched = self._registry.is_batched_class(spec.name)
        if not (found or is_batched):
            return b""
        return b'{"is_batched":%b,"data":%b}' % (json.dumps(is_batched).encode(), data)

    def _queue_of(self, name: str) -> deque[tuple[object, Callable[[], object]]]:
        """A queue that the factory's thread will empty. Hold the lock."""
        if name not in self._queues:
            threading.Thread(
                target=self._work, args=[name], name="prepare_spec", daemon=True
            ).start()
        return self._queues.setdefault(name, deque())

    def _work(self, name: str) -> None:
        while True:
            with self._lock:
                if not self._queues[name]:
                    del self._queues[name]
                    return
                key, call = self._queues[name].popleft()
            try:
                with _logged_if_slow(name):
                    data = _as_json(call)
            except Exception as e:
                with self._lock:
                    future = self._pending.pop(key)
                future.set_exception(e)
            else:
                with self._lock:
                    future, self._done[key] = self._pending.pop(key), data
                future.set_result(data)


@contextmanager
def _logged_if_slow(name: str) -> Iterator[None]:
    message = (
        f"prepare_spec of {name} has not returned for {PROCESSOR_SECONDS} s, and that "
        "factory's new specs wait for it. Mend it and restart the engine, or raise "
        f"{PROCESSOR_SECONDS.variable}."
    )
    timer = threading.Timer(PROCESSOR_SECONDS.value, logger.error, [message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _as_json(call: Callable[[], object]) -> bytes:
    """What the call returns. Raises `LogitsSpecError`, whatever goes wrong."""
    try:
        result = call()
    except BaseException as e:
        cause = str(e) if isinstance(e, ValueError) else f"{type(e).__name__}: {e}"
        raise LogitsSpecError(shorten(cause).encode(errors="replace").decode()) from e
    try:
        data = to_json(result).encode()
    except LogitsSpecError as e:
        raise LogitsSpecError(
            f"prepare_spec must return data such as args may hold, and {e}"
        ) from None
    if len(data) > MAX_PREPARED_BYTES:
        raise LogitsSpecError(
            f"prepare_spec may return {MAX_PREPARED_BYTES >> 20} MiB as JSON"
        )
    return data
