# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The processor time that one request's masks may take of a step."""

import gc
import math
import threading
import time
from collections.abc import Callable
from functools import cached_property
from typing import ParamSpec, TypeVar
from weakref import WeakValueDictionary

from vllm.limits.settings import MASK_SECONDS

from ..errors import LogitsSpecError
from .bitmask import TokenMask

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")

_SHARE_PER_TOKEN = 0.01
"""The share of the limit that each token adds, so that the ordinary masks of a request
with many sequences fit.
"""


class _Clock(threading.local):
    refunded = 0.0
    collecting_since = 0.0
    deadline = math.inf
    """When the budget of the running work is spent, in `charged_seconds`."""


class _Overrun(Exception):
    """Leaves work whose budget is spent."""


_clock = _Clock()


def charged_seconds() -> float:
    """The clock of all budgets: this thread's processor time, less refunds."""
    return time.thread_time() - _clock.refunded


def refund_since(start: float) -> None:
    """Set `charged_seconds` back to `start`: other sequences caused the work since."""
    _clock.refunded += charged_seconds() - start


def _refund_full_collection(phase: str, info: dict[str, int]) -> None:
    """Python's collector walks the whole heap, within whichever call sets it off."""
    if info["generation"] == 2 and phase == "start":
        _clock.collecting_since = charged_seconds()
    elif info["generation"] == 2:
        refund_since(_clock.collecting_since)


gc.callbacks.append(_refund_full_collection)


def stop_if_overrun() -> None:
    """Make the `MaskBudget.run` around this call fail now, if its budget is spent."""
    if charged_seconds() > _clock.deadline:
        raise _Overrun


class MaskBudget:
    """The time for masks that a request's sequences and constraints share.

    The whole batch waits for masks. A call into a library cannot be interrupted, so
    after the one that overruns, all others fail at once.
    """

    def __init__(self, seconds: float | None = None) -> None:
        self._seconds = self._left = seconds or MASK_SECONDS.value
        self._step: object = None
        self._is_spent = False

    @cached_property
    def optional(self) -> "MaskBudget":
        """A budget for the request's optional work, which runs out before this one."""
        return MaskBudget(self._seconds / 2)

    def add_token(self, step: object) -> None:
        """Note that a mask is due. The budget is full again whenever `step` changes."""
        if step != self._step:
            self._step, self._left = step, self._seconds
        self._left += self._seconds * _SHARE_PER_TOKEN

    def run(
        self, work: Callable[_Args, _Result], *args: _Args.args, **kwargs: _Args.kwargs
    ) -> _Result:
        """What `work` returns. Raises `LogitsSpecError` if the budget is spent."""
        if not self._is_spent:
            start, outer_deadline = charged_seconds(), _clock.deadline
            _clock.deadline = start + self._left
            try:
                result = work(*args, **kwargs)
                self._left -= charged_seconds() - start
                if self._left >= 0:
                    return result
            except _Overrun:
                pass
            finally:
                _clock.deadline = outer_deadline
            self._is_spent = True
        raise LogitsSpecError(
            f"the request's masks took over {self._seconds:g} s of one step. Make the "
            f"constraint less ambiguous, ask for fewer sequences, {MASK_SECONDS.remedy}"
        )


class Untimed(MaskBudget):
    """For work that runs only within another budget's `run`, which times it."""

    def run(
        self, work: Callable[_Args, _Result], *args: _Args.args, **kwargs: _Args.kwargs
    ) -> _Result:
        return work(*args, **kwargs)


class BudgetedMask(TokenMask):
    """A mask that may be slow to compute, and so does that within a budget."""

    budget: MaskBudget | None = None
    """The request's budget, if a `Chain` runs this mask. Otherwise steps are not known,
    and nothing is timed.
    """


_budgets: WeakValueDictionary[bytes, MaskBudget] = WeakValueDictionary()


def budget_for(request_key: bytes | None) -> MaskBudget:
    """The budget that the request's other sequences have here, or a new one."""
    budget = MaskBudget()
    return _budgets.setdefault(request_key, budget) if request_key else budget
