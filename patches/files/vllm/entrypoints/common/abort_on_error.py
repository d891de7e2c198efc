# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Leaves `LLM` as it was before a call that fails or is interrupted."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from vllm.v1.engine.core_client import InprocClient


def abort_on_error(run: Callable[..., Any]) -> Callable[..., Any]:
    """Abort the failed call's requests, lest the next call return their outputs."""

    @functools.wraps(run)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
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
