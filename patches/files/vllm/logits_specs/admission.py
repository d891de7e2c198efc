# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Checks a request's `logits_processors` before the engine takes it."""

import json
from typing import Any

from .checker import MAX_COMPILE_SECONDS, Checker
from .live import LiveProcessor, name_of
from .registry import Registry
from .spec import EXAMPLE, MAX_BYTES, MAX_SPECS, LogitsSpec, LogitsSpecError, to_json


class Admitted(list[Any]):
    """Checked specs as dicts, and `LiveProcessor`s. They need no second check."""


class Admission:
    def __init__(
        self, registry: Registry, *, crosses_processes: bool, allow_pickle: bool
    ) -> None:
        self._registry = registry
        self._checker = Checker(registry.vocabulary)
        self.crosses_processes = crosses_processes
        self._allow_pickle = allow_pickle

    def admit(self, processors: Any) -> Admitted:
        """A copy that later changes to the caller's specs do not reach."""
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
                    seconds_left = self._checker.check(constraint, seconds_left)
                admitted.append(spec.to_dict())
            except LogitsSpecError as e:
                raise LogitsSpecError(f"{label(position, name)}: {e}") from e.__cause__
        return admitted

    def wrap_live(self, processor: Any) -> LiveProcessor:
        if self.crosses_processes and not self._allow_pickle:
            path = f"{getattr(processor, '__module__', 'my_module')}:make_processor"
            raise LogitsSpecError(
                "a live object cannot reach the engine's other processes. Pass a "
                f'spec, {{"name": "{path}", "args": {{...}}}}, and list its name in '
                "allowed_logits_processors. Or set "
                "VLLM_ALLOW_INSECURE_SERIALIZATION=1 to send it as pickle"
            )
        return LiveProcessor(processor, crosses_processes=self.crosses_processes)


def label(position: int, name: str | None) -> str:
    """How messages refer to one of a request's processors."""
    return f"logits_processors[{position}]" + (f" ({name:.100})" if name else "")
