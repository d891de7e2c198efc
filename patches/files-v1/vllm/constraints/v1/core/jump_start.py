# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Turns jumps on when an engine core starts, or says why this engine cannot jump."""

from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from vllm.config import VllmConfig
from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.v1.config import unsupported_feature
from vllm.logger import init_logger
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import CircularBufferManager

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore

logger = init_logger(__name__)


def start_jump_forward(core: "EngineCore") -> None:
    """Turn jumps on if `jump_forward` is set, or log what prevents them.

    Call it once the core has its scheduler, and the workers their model.
    """
    if not core.vllm_config.model_config.jump_forward:
        return
    from vllm.constraints.v1.core.jump_finder import (
        ForcedByGrammars,  # Imports llguidance.
    )

    if (obstacle := _find_obstacle(core)) is None:
        assert isinstance(core.scheduler, Scheduler)
        try:
            forced = ForcedByGrammars(core)
            core.scheduler.jumps.find_forced = forced.find
            core.grammar_queue.prepare = forced.tables_for
            return
        except LogitsSpecError as e:
            obstacle = f"this tokenizer ({e})"
    logger.warning(
        "jump_forward does not work with %s, so every token is sampled.", obstacle
    )


def _find_obstacle(core: "EngineCore") -> str | None:
    """The name of what needs a step for each token in this engine, or None."""
    if obstacle := _obstacle_in_config(core.vllm_config):
        return obstacle
    assert isinstance(core.scheduler, Scheduler)
    caches = core.scheduler.kv_cache_manager.coordinator.single_type_managers
    # A ring has room to take back the drafts, and a jump takes back one token more.
    has_ring = any(isinstance(cache, CircularBufferManager) for cache in caches)
    if has_ring and core.scheduler.num_spec_tokens:
        return "speculation on this model"
    return next(filter(None, core.collective_rpc(_obstacle_in_worker)), None)


def _obstacle_in_config(config: VllmConfig) -> str | None:
    model = config.model_config
    has_processors = model.logits_processors or entry_points(
        group="vllm.logits_processors"
    )
    obstacles = {
        "a model that does not generate": model.runner_type != "generate",
        "engine-wide logits processors": has_processors,
        "outputs such as routed experts": config.aux_output_config.enabled,
        "a KV connector": config.kv_transfer_config,
        "a custom scheduler": config.scheduler_config.scheduler_cls,
    }
    return unsupported_feature(config) or next(filter(obstacles.get, obstacles), None)


def _obstacle_in_worker(worker: Any) -> str | None:
    """The name of what prevents jumps in this worker, or None.

    It runs in each worker, whose model runner may be any platform's.
    """
    from vllm.model_executor.layers.attention import PrefillPrefixLMAttention

    state = getattr(getattr(worker, "model_runner", None), "model_state", None)
    if state is None or not type(worker.model_runner).__module__.startswith("vllm."):
        return "this platform's model runner"
    # The others keep more of a request than its tokens and its KV cache.
    if type(state).__name__ != "DefaultModelState":
        return f"this kind of model ({type(state).__name__})"
    # Its tokens see those after them in a step, so a jump would change the output.
    layers = worker.model_runner.get_model().modules()
    if any(isinstance(layer, PrefillPrefixLMAttention) for layer in layers):
        return "a prefix language model"
    return "video pruning" if state.mm_pruner else None
