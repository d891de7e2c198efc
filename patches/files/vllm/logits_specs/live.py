# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Processors that a Python program passes as objects instead of specs."""

import copy
from typing import Any

from .calling import Step, adapt
from .spec import LogitsSpecError


class LiveProcessor:
    """The template from which each sequence gets its own copy.

    No JSON can produce this type, so an HTTP request cannot carry one.
    """

    def __init__(self, processor: Any, *, crosses_processes: bool) -> None:
        self.name = name_of(processor)
        if isinstance(processor, type):
            raise LogitsSpecError("it is a class; pass an instance of it")
        adapt(processor)
        self._processor = self._pickled = None
        try:
            if crosses_processes:
                import cloudpickle

                # As bytes, what the worker cannot unpickle fails only this request.
                self._pickled = cloudpickle.dumps(processor)
            else:
                self._processor = processor
        except Exception as e:
            raise LogitsSpecError(f"it cannot be pickled: {e}. Use a spec") from e

    def new_step(self) -> Step:
        return adapt(self._new_copy())

    def _new_copy(self) -> Any:
        processor: Any = self._processor
        if self._pickled is not None:
            import cloudpickle

            processor = cloudpickle.loads(self._pickled)
        if callable(clone := getattr(processor, "clone", None)):
            return clone()
        if self._pickled is not None:
            return processor
        try:
            return copy.deepcopy(processor)
        except Exception as e:
            raise LogitsSpecError(f"it cannot be copied: {e}. Give it a clone()") from e


class SharedProcessor(LiveProcessor):
    """For releases that take callables already: one object for all sequences, which
    gets a list of ids however it is annotated."""

    def __init__(self, processor: Any) -> None:
        super().__init__(processor, crosses_processes=False)

    def new_step(self) -> Step:
        return adapt(self._processor, prefer_lists=True)


def name_of(processor: Any) -> str:
    return getattr(processor, "__name__", type(processor).__name__)
