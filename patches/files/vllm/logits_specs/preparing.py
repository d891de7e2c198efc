# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs factories' `prepare_spec` in the front end, once for each distinct input."""

import json
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from cachetools import LRUCache

from vllm.constraints.errors import LogitsSpecError, shorten
from vllm.constraints.plain_data import to_json
from vllm.constraints.waiting import Check

from .registry import Registry
from .spec import LogitsSpec

MAX_PREPARED_BYTES = 16 << 20
"""Of what one call of `prepare_spec` returns, as compact JSON."""


class Preparer:
    """Safe to call from several threads.

    Each factory has one thread, so its calls never overlap, and a slow one holds up
    only its own requests.
    """

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._threads = defaultdict[str, ThreadPoolExecutor](
            partial(ThreadPoolExecutor, 1, "prepare_spec")
        )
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
                    thread = self._threads[spec.name]
                    self._pending[key] = thread.submit(self._run, key, call)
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

    def _run(self, key: object, call: Callable[[], object]) -> bytes:
        try:
            data = _as_json(call)
            with self._lock:
                self._done[key] = data
            return data
        finally:
            with self._lock:
                del self._pending[key]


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
