# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Checks a request's `logits_processors` before the engine takes it."""

import json
import threading
from collections.abc import Sequence

from cachetools import LRUCache

from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.fingerprints import fingerprint
from vllm.constraints.plain_data import to_json
from vllm.constraints.waiting import Check, Overloaded

from . import metrics
from .admitted import Admitted, CheckedSpec, checked_spec
from .batched import BatchedProcessor
from .builtins import Spent
from .builtins.token_filters import NO_TOKEN_LEFT
from .preparing import Preparer
from .registry import BUILTINS, CONSTRAINTS, TOKEN_LISTS, Registry
from .runtime.callables import Processor
from .runtime.live import LiveProcessor, name_of
from .spec import (
    EXAMPLE,
    MAX_BYTES,
    MAX_SPECS,
    LogitsSpec,
    ProcessorLabel,
    spec_name,
)

_TOO_LARGE = f"a request's args may total {MAX_BYTES >> 20} MiB as JSON"
_ONLY_AS_A_SPEC = (
    "a BatchedProcessor is built on every rank, so it cannot be a live object. Pass a "
    "spec, and list its class in allowed_logits_processors"
)


def _leaves_no_token(entry: object, size: int, masked: set[int]) -> bool:
    """Whether it is a token list that leaves only ids that are masked."""
    if not isinstance(entry, dict) or entry["name"] not in TOKEN_LISTS:
        return False
    ids = entry["args"]["ids"]
    if entry["name"] == "allow_tokens":
        return all(i in masked for i in ids)
    return len(ids) + len(masked) >= size and len(masked.union(ids)) == size


def _is_live(entry: object) -> bool:
    return callable(entry) or isinstance(entry, LiveProcessor)


class Admission:
    """One engine's checks. Safe to call from several threads."""

    def __init__(
        self,
        registry: Registry,
        model_name: str,
        *,
        crosses_processes: bool,
        allow_pickle: bool,
    ) -> None:
        self.registry = registry
        self.crosses_processes = crosses_processes
        self._model_name = model_name
        self._allow_pickle = allow_pickle
        self._checkers = {
            new: new(registry.vocabulary, model_name)
            for new in {builtin.new_checker for builtin in BUILTINS.values()}
            if new is not None
        }
        self._preparer = Preparer(registry)
        # With the size of its args. Small ones count as 16 KiB, to bound their number.
        self._checked: LRUCache[bytes, tuple[CheckedSpec, int]] = LRUCache(
            4 * MAX_BYTES, getsizeof=lambda entry: max(entry[1], 16 << 10)
        )
        self._lock = threading.Lock()
        metrics.start_at_zero(model_name, registry.names)

    def check(
        self, processors: object, masked: set[int], has_core: bool = False
    ) -> Check[Admitted]:
        """A checked copy of the list, which the caller's later changes do not reach.

        `masked` are the ids that the request can never sample. `has_core` says that an
        engine core is free to take its constraint. Raises `LogitsSpecError`, naming the
        first processor that is wrong, or `Overloaded`.
        """
        if not isinstance(processors, list | tuple):
            raise LogitsSpecError(
                f"logits_processors must be a list, such as [{EXAMPLE}]; "
                f"got {type(processors).__name__}."
            )
        count = sum(not _is_live(entry) for entry in processors)
        if count > MAX_SPECS:
            raise LogitsSpecError(
                f"logits_processors has {count} specs; the limit is {MAX_SPECS}."
            )
        if isinstance(processors, Admitted):
            admitted = processors
        else:
            for label in set(map(self._metric_label, processors)):
                metrics.REQUESTS.labels(self._model_name, label).inc()
            admitted = yield from self._check_each(processors, has_core)
        for position, entry in enumerate(admitted):
            if _leaves_no_token(entry, self.registry.vocabulary.size, masked):
                raise self._refusal(position, entry, LogitsSpecError(NO_TOKEN_LEFT))
        return admitted

    def _refusal(self, position: int, entry: object, cause: Exception) -> Exception:
        """The error that names this processor, after counting it in the metrics."""
        is_busy = isinstance(cause, Overloaded)
        outcome = "overloaded" if is_busy else "refused"
        label = self._metric_label(entry)
        metrics.FAILURES.labels(self._model_name, label, outcome).inc()
        name = name_of(entry) if callable(entry) else spec_name(entry)
        kind = Overloaded if is_busy else LogitsSpecError
        return kind(f"{ProcessorLabel(position, name)}: {cause}")

    def _check_each(
        self, processors: Sequence[object], has_core: bool
    ) -> Check[Admitted]:
        admitted = Admitted(model_name=self._model_name)
        num_constraints = sum(spec_name(each) in CONSTRAINTS for each in processors)
        bytes_left, spent = MAX_BYTES, Spent(has_core and num_constraints < 2)
        for position, entry in enumerate(processors):
            try:
                if callable(entry):
                    admitted.append(self.wrap_live(entry))
                    continue
                if isinstance(entry, BatchedProcessor):
                    raise LogitsSpecError(_ONLY_AS_A_SPEC)
                spec, size = self._plain_copy(LogitsSpec.from_value(entry))
                if (bytes_left := bytes_left - size) < 0:
                    raise LogitsSpecError(_TOO_LARGE)
                admitted.append(spec)
                name = spec_name(entry)
                if name is None or name not in BUILTINS:
                    own = LogitsSpec.from_value(spec)
                    prepared = yield from self._preparer.prepare(own)
                    admitted[-1] = spec.with_prepared(prepared)
                    continue
                built = self.registry.build_for(spec)
                if new := BUILTINS[name].new_checker:
                    prepared = yield from self._checkers[new].check(built, spent)
                    admitted[-1] = spec.with_prepared(prepared)
            except (LogitsSpecError, Overloaded) as e:
                raise self._refusal(position, entry, e) from e.__cause__
        return admitted

    def _plain_copy(self, given: LogitsSpec) -> tuple[CheckedSpec, int]:
        """The spec and the size of its args. Raises if they are not plain data."""
        key = fingerprint(given)
        with self._lock:
            if key and (known := self._checked.get(key)):
                return known
        args = to_json(given.args).encode()
        if len(args) > MAX_BYTES:
            raise LogitsSpecError(_TOO_LARGE)
        listed = self.registry.listed_name(given.name)
        name = json.dumps(listed or given.name[:1000]).encode()
        copied = checked_spec(b'{"name":%b,"args":%b}' % (name, args)), len(args)
        if key:
            with self._lock:
                self._checked[key] = copied
        return copied

    def _metric_label(self, entry: object) -> str:
        if _is_live(entry):
            return metrics.CALLABLE
        return self.registry.listed_name(spec_name(entry) or "") or metrics.UNKNOWN

    def wrap_live(self, processor: Processor) -> LiveProcessor:
        """The callable as the worker takes it. Raises if it cannot get there."""
        if self.crosses_processes and not self._allow_pickle:
            path = f"{getattr(processor, '__module__', 'my_module')}:make_processor"
            raise LogitsSpecError(
                "a live object cannot reach the engine's other processes. Pass a "
                f'spec, {{"name": "{path}", "args": {{...}}}}, and list its name in '
                "allowed_logits_processors. Or set "
                "VLLM_ALLOW_INSECURE_SERIALIZATION=1 to send it as pickle"
            )
        return LiveProcessor(processor, crosses_processes=self.crosses_processes)
