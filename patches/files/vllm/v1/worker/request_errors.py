# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Lets a worker fail one request instead of the engine."""

import dataclasses
from collections.abc import Callable
from typing import Any

from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.sampling_params import SamplingParams

logger = init_logger(__name__)


class RequestErrors:
    """Collects failures until the step's `ModelRunnerOutput` carries them away."""

    def __init__(self) -> None:
        self._errors: dict[str, RequestError] = {}

    def fail(self, req_id: str, error: RequestError) -> None:
        self._errors.setdefault(req_id, error)

    def take(self) -> dict[str, RequestError] | None:
        if not self._errors:
            return None
        errors, self._errors = self._errors, {}
        return errors

    def guard(self, req_id: str, add: Callable[..., object], *args: Any) -> None:
        """Call `add(*args)`, whose last argument describes a new request.

        The request is already in this step's batch on every rank. If `add` raises,
        a harmless stand-in runs in its place, and the scheduler drops the result.
        """
        try:
            add(*args)
        except Exception as e:
            logger.exception("Cannot start request %s.", req_id)
            message = f"The worker cannot start this request: {type(e).__name__}: {e}"
            self.fail(req_id, RequestError("worker_error", message))
            add(*args[:-1], _stand_in(args[-1]))


def _stand_in(request: Any) -> Any:
    if isinstance(request, SamplingParams):
        return SamplingParams(temperature=0)
    params = request.sampling_params and _stand_in(request.sampling_params)
    return dataclasses.replace(request, sampling_params=params, mm_features=[])
