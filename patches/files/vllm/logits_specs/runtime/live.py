# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Processors that a Python program passes as objects instead of specs."""

import copy
from typing import Any

from vllm.constraints.errors import LogitsSpecError

from .callables import Processor, Step, as_step
from .randomness import Loan, RandomState


class LiveProcessor:
    """A processor object, kept as a template of which each sequence gets a copy.

    No JSON can produce this type, so an HTTP request cannot carry one.
    """

    def __init__(self, processor: Processor, *, crosses_processes: bool) -> None:
        self.name = name_of(processor)
        if isinstance(processor, type):
            raise LogitsSpecError("it is a class; pass an instance of it")
        as_step(processor)
        # As bytes, what the worker cannot unpickle fails only this request.
        self._template = _pickled(processor) if crosses_processes else processor

    def new_step(self) -> Step:
        """A step for one sequence. Raises `LogitsSpecError` if no copy can be made."""
        return as_step(self.new_copy())

    def new_copy(self) -> Processor:
        """The processor for one sequence."""
        processor: Any = self._template
        if isinstance(processor, bytes):
            import cloudpickle

            processor = cloudpickle.loads(processor)
        if callable(clone := getattr(processor, "clone", None)):
            return clone()
        if isinstance(self._template, bytes):
            return processor
        try:
            return copy.deepcopy(processor)
        except Exception as e:
            raise LogitsSpecError(f"it cannot be copied: {e}. Give it a clone()") from e


def name_of(processor: Processor) -> str:
    """A function's name, or that of an object's class."""
    return getattr(processor, "__name__", type(processor).__name__)


def _pickled(processor: Processor) -> bytes:
    try:
        import cloudpickle

        with Loan() as loan, loan.to(RandomState()):
            return cloudpickle.dumps(processor)
    except Exception as e:
        raise LogitsSpecError(f"it cannot be pickled: {e}. Use a spec") from e
