# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Lets a worker fail one request instead of the engine."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar, cast

from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import NewRequestData

logger = init_logger(__name__)

Request = TypeVar("Request", bound=SamplingParams | NewRequestData)


class RequestErrors:
    """Collects failures until the step's `ModelRunnerOutput` carries them away."""

    def __init__(self) -> None:
        self._errors: dict[str, RequestError] = {}

    def fail(self, req_id: str, error: RequestError) -> None:
        """Fail the request at this step. Its first error is the one reported."""
        self._errors.setdefault(req_id, error)

    def take(self) -> dict[str, RequestError] | None:
        """The errors since the last call, by request id; None if there are none."""
        if not self._errors:
            return None
        errors, self._errors = self._errors, {}
        return errors

    def add_or_fail(
        self, req_id: str, add: Callable[[Request], object], request: Request
    ) -> None:
        """Call `add(request)`, and fail only that request if it raises.

        The request is already in this step's batch on every rank. If `add` raises,
        a harmless stand-in runs in its place, and the scheduler drops the result.
        """
        try:
            add(request)
        except Exception as e:
            logger.exception("Cannot start request %s.", req_id)
            message = f"The worker cannot start this request: {type(e).__name__}: {e}"
            self.fail(req_id, RequestError("worker_error", message))
            add(cast(Request, _stand_in(request)))


def _stand_in(request: object) -> SamplingParams | NewRequestData:
    """A request of the same kind, with nothing in it that could fail."""
    if isinstance(request, NewRequestData):
        params = SamplingParams(temperature=0) if request.sampling_params else None
        return dataclasses.replace(request, sampling_params=params, mm_features=[])
    return SamplingParams(temperature=0)
