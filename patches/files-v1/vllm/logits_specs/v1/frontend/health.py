# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Fails health checks while a logits processor holds up the engine."""

from vllm import envs
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.logits_specs.runtime.watch import Call
from vllm.logits_specs.v1.stalls import describe, find_stall
from vllm.v1.engine.exceptions import EngineUnhealthyError

logger = init_logger(__name__)


class ProcessorHealth:
    """A front end's view of its engines' workers, if those are on its machine."""

    def __init__(self, vllm_config: VllmConfig) -> None:
        self.instance_ids: set[str] = set()
        """Those of the engine cores, each of which may have a config of its own."""
        allowed = vllm_config.model_config.allowed_logits_processors
        self._is_needed = bool(allowed) or envs.VLLM_ALLOW_INSECURE_SERIALIZATION
        self._logged: Call | None = None

    def check(self) -> None:
        """Raise `EngineUnhealthyError` if a processor has not returned for too long."""
        for instance_id in self.instance_ids if self._is_needed else ():
            if call := find_stall(instance_id):
                if call != self._logged:  # Its worker may be unable to log.
                    self._logged = call
                    logger.error("Health checks fail. %s", describe(call))
                raise EngineUnhealthyError(describe(call), "processor_stalled")
