# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Leaves `LLM` as it was before a call that fails or is interrupted."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from vllm.v1.engine.core_client import InprocClient

if TYPE_CHECKING:
    from vllm.entrypoints.common.offline import OfflineInferenceMixin

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")
_Method = Callable[Concatenate["OfflineInferenceMixin", _Args], _Result]


def abort_on_error(run: _Method[_Args, _Result]) -> _Method[_Args, _Result]:
    """The method, aborting its requests if it raises.

    Otherwise the next call would return their outputs among its own.
    """

    @functools.wraps(run)
    def guarded(
        self: "OfflineInferenceMixin", /, *args: _Args.args, **kwargs: _Args.kwargs
    ) -> _Result:
        engine = self.llm_engine
        requests = engine.output_processor.request_states
        earlier = set(requests)
        try:
            return run(self, *args, **kwargs)
        except BaseException:
            if left := [req_id for req_id in requests if req_id not in earlier]:
                with suppress(Exception):  # A dead engine: its own error says more.
                    engine.abort_request(left, internal=True)
                    if isinstance(engine.engine_core, InprocClient):
                        # A step that was cut short leaves unwritten blocks cached.
                        engine.reset_prefix_cache()
            raise

    return guarded
