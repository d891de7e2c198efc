# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Brings the vocabulary mask up to date before a step with new weights.

A front end does so only when it admits a request. That misses the requests that were
running or queued during the update, and those of the Rust front end.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.interface import SchedulerInterface
    from vllm.v1.executor import Executor


class VocabMaskCoreMixin:
    """`EngineCore`'s methods that keep the mask in step with the weights."""

    vllm_config: "VllmConfig"
    model_executor: "Executor"
    scheduler: "SchedulerInterface"

    _weights_may_differ = False

    def note_worker_call(self, method: object) -> None:
        """Note that the weights may have changed. Call it for each `collective_rpc`."""
        config = self.vllm_config.model_config
        if method != "get_vocab_mask_state" and config.vocab_limit == "auto":
            self._weights_may_differ = bool(config.vocab_limit_ids)

    def refresh_vocab_mask(self) -> None:
        """Have the workers unmask rows that have changed. Call it before each step."""
        if self._weights_may_differ and self.scheduler.has_requests():
            call = self.model_executor.collective_rpc
            self._weights_may_differ = not all(call("compare_vocab_weights"))
