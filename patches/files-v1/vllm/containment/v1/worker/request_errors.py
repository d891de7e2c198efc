# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Lets a worker fail one request instead of the engine."""

import contextlib
import dataclasses
import functools
from collections import deque
from collections.abc import Callable

import msgspec
import torch

from vllm.containment.v1.frontend.error_causes import describe
from vllm.distributed import get_pp_group
from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import NewRequestData

logger = init_logger(__name__)

_Add = Callable[..., object]
"""A method that adds a request, given last as `SamplingParams` or `NewRequestData`."""

_TAG = 0xE44
"""The tag that tells errors from other messages between pipeline stages."""


class RequestErrors:
    """Collects failures until the step's `ModelRunnerOutput` carries them away."""

    def __init__(self) -> None:
        self._errors: dict[str, RequestError] = {}
        self._sends: deque[torch.distributed.Work] = deque()

    def fail(self, req_id: str, error: RequestError) -> None:
        """Fail the request at this step. Its first error is the one reported."""
        self._errors.setdefault(req_id, error)

    def get(self, req_id: str) -> RequestError | None:
        """The request's error at this step, if it has one."""
        return self._errors.get(req_id)

    def take(self) -> dict[str, RequestError] | None:
        """The errors since the last call, by request id; None if there are none."""
        if not self._errors:
            return None
        errors, self._errors = self._errors, {}
        return errors

    def gather_on_last_stage(self) -> None:
        """Move the errors to the last pipeline stage, as only that one reports.

        Every stage must call it in the same steps. It uses no device, and the earlier
        stages do not wait for the last.
        """
        group = get_pp_group()
        if group.is_last_rank:
            for rank in group.ranks[:-1]:
                size = torch.empty(1, dtype=torch.int64)
                torch.distributed.recv(size, rank, group.cpu_group, _TAG)
                data = torch.empty(int(size), dtype=torch.uint8)
                torch.distributed.recv(data, rank, group.cpu_group, _TAG)
                errors = msgspec.msgpack.decode(
                    data.numpy().data, type=dict[str, RequestError]
                )
                self._errors = errors | self._errors
            return
        encoded = bytearray(msgspec.msgpack.encode(self.take() or {}))
        data = torch.frombuffer(encoded, dtype=torch.uint8)
        for part in (torch.tensor([len(data)]), data):
            send = torch.distributed.isend(part, group.last_rank, group.cpu_group, _TAG)
            assert send is not None
            self._sends.append(send)
        # A send must be kept until it is received. These are from steps long done.
        while len(self._sends) > 8 * group.world_size:
            self._sends.popleft().wait()

    def guard_for(self, req_id: str) -> Callable[[_Add], _Add]:
        """A decorator under which an `add_request` that raises fails only this request.

        The request is already in this step's batch on every rank. So a harmless
        stand-in runs in its place, and the scheduler drops the result.
        """
        return lambda add: functools.partial(self._add_or_fail, req_id, add)

    def _add_or_fail(self, req_id: str, add: _Add, *args: object) -> None:
        try:
            add(*args)
        except Exception as e:
            logger.exception("Cannot start request %s.", req_id)
            message = f"The worker cannot start this request: {describe(e)}"
            self.fail(req_id, RequestError("stand_in", message))
            _add_stand_in(functools.partial(add, *args[:-1]), args[-1])


def _add_stand_in(add: _Add, request: object) -> None:
    """Add a request of the same kind, without what fails.

    Caches and connectors keep the stand-in's blocks under the request's keys, and its
    media decide positions. So it keeps all media before the first that fails: blocks
    up to there are right, and the keys of the later ones name that item.
    """
    if not isinstance(request, NewRequestData):
        add(SamplingParams(temperature=0))
        return
    params = SamplingParams(temperature=0) if request.sampling_params else None
    plain = functools.partial(dataclasses.replace, request, sampling_params=params)
    for count in range(len(request.mm_features), 0, -1):
        with contextlib.suppress(Exception):
            add(plain(mm_features=request.mm_features[:count]))
            return
    add(plain(mm_features=[]))
