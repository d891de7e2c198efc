# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Fails health checks while a logits processor holds up the engine."""

from weakref import WeakKeyDictionary

from vllm import envs
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.logits_specs.v1.stalls import describe, find_stall
from vllm.v1.engine.exceptions import EngineUnhealthyError

logger = init_logger(__name__)

_instance_ids: WeakKeyDictionary[object, set[str]] = WeakKeyDictionary()
"""For each client, those of its engine cores, which may have configs of their own."""


def note_engine_core(client: object, instance_id: str) -> None:
    """Have `check_processors` cover the workers of this core."""
    _instance_ids.setdefault(client, set()).add(instance_id)


def check_processors(client: object, vllm_config: VllmConfig) -> None:
    """Raise `EngineUnhealthyError` if a worker on this machine is held up by one."""
    allowed = vllm_config.model_config.allowed_logits_processors
    if not (allowed or envs.VLLM_ALLOW_INSECURE_SERIALIZATION):
        return
    for instance_id in _instance_ids.get(client, ()):
        if call := find_stall(instance_id):
            # Its worker cannot log it while the processor holds Python's lock.
            logger.error("Health check failed. %s", describe(call))
            raise EngineUnhealthyError(describe(call), "processor_stalled")
