# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Checks a request's `logits_processors` before the engine takes it."""

import json
from typing import Any

from .builtins.token_filters import NO_TOKEN_LEFT
from .compile.trial import MAX_COMPILE_SECONDS, TrialCompiler
from .registry import TOKEN_LISTS, Registry
from .runtime.callables import Processor
from .runtime.live import LiveProcessor, name_of
from .spec import (
    EXAMPLE,
    MAX_BYTES,
    MAX_SPECS,
    LogitsSpec,
    LogitsSpecError,
    processor_label,
    to_json,
)


class Admitted(list[dict[str, Any] | LiveProcessor]):
    """Checked specs as dicts, and `LiveProcessor`s. They need no second check."""


def check_token_lists(admitted: Admitted, size: int, masked: set[int]) -> None:
    """Raise `LogitsSpecError` for a list that leaves only ids that are masked.

    For an engine whose mask varies, so that its `Vocabulary` cannot hold it.
    """
    for position, entry in enumerate(admitted):
        if not isinstance(entry, dict) or (name := entry["name"]) not in TOKEN_LISTS:
            continue
        ids = entry["args"]["ids"]
        if name == "allow_tokens":
            is_empty = all(i in masked for i in ids)
        else:
            is_empty = len(ids) + len(masked) >= size and len(masked.union(ids)) == size
        if is_empty:
            raise LogitsSpecError(f"{processor_label(position, name)}: {NO_TOKEN_LEFT}")


class Admission:
    """One engine's checks. Safe to call from several threads."""

    def __init__(
        self, registry: Registry, *, crosses_processes: bool, allow_pickle: bool
    ) -> None:
        self._registry = registry
        self._trials = TrialCompiler(registry.vocabulary)
        self.crosses_processes = crosses_processes
        self._allow_pickle = allow_pickle

    def admit(self, processors: object) -> Admitted:
        """A checked copy, which later changes to the caller's specs do not reach.

        Raises `LogitsSpecError`, naming the first processor that is wrong.
        """
        if isinstance(processors, Admitted):
            return processors
        if not isinstance(processors, list | tuple):
            raise LogitsSpecError(
                f"logits_processors must be a list, such as [{EXAMPLE}]; "
                f"got {type(processors).__name__}."
            )
        if (count := sum(not callable(entry) for entry in processors)) > MAX_SPECS:
            raise LogitsSpecError(
                f"logits_processors has {count} specs; the limit is {MAX_SPECS}."
            )

        admitted = Admitted()
        bytes_left, seconds_left = MAX_BYTES, MAX_COMPILE_SECONDS
        for position, entry in enumerate(processors):
            name = None
            try:
                if callable(entry):
                    name = name_of(entry)
                    admitted.append(self.wrap_live(entry))
                    continue
                spec = LogitsSpec.from_value(entry)
                name, text = spec.name, to_json(spec.args)
                if (bytes_left := bytes_left - len(text.encode())) < 0:
                    raise LogitsSpecError(
                        f"a request's args may total {MAX_BYTES >> 20} MiB as JSON"
                    )
                spec = LogitsSpec(name, json.loads(text))
                if constraint := self._registry.check(spec):
                    seconds_left = self._trials.check(constraint, seconds_left)
                admitted.append(spec.to_dict())
            except LogitsSpecError as e:
                raise LogitsSpecError(
                    f"{processor_label(position, name)}: {e}"
                ) from e.__cause__
        return admitted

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
