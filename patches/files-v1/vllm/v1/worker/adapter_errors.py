# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Fails the requests of an adapter that cannot be loaded, instead of the engine."""

from typing import TYPE_CHECKING

import msgspec
import torch

from vllm.distributed import get_pp_group, get_tp_group
from vllm.logger import init_logger
from vllm.lora.request import LoRARequest
from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine.error_causes import describe

if TYPE_CHECKING:
    from vllm.lora.worker_manager import WorkerLoRAManager
    from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

logger = init_logger(__name__)

_Errors = dict[int, RequestError]
"""By the adapter's id."""


def load_adapters_or_fail(
    runner: "GPUModelRunner | StandaloneCPUModelRunner", step: SchedulerOutput
) -> None:
    """Load this step's adapters, so that the runner finds them ready.

    A request whose adapter fails runs the step without one, and its result is dropped.
    """
    state = runner.lora_state
    if not state.lora_requests:
        return
    wanted = {
        req_id: state.lora_requests[req_id]
        for req_id in step.num_scheduled_tokens
        if req_id in state.lora_requests
    }
    # Ranks compare notes only when such a request starts, not at every token.
    is_starting = any(new.lora_request for new in step.scheduled_new_reqs)
    if not is_starting and get_tp_group().world_size * get_pp_group().world_size > 1:
        return

    adapters: dict[int, LoRARequest] = {}
    for req_id, adapter in wanted.items():
        if adapter.load_inplace:  # Once is enough: the runner would, at every step.
            adapters[adapter.lora_int_id] = adapter
            settled = msgspec.structs.replace(adapter, load_inplace=False)
            state.lora_requests[req_id] = settled
        adapters.setdefault(adapter.lora_int_id, adapter)
    errors = _on_any_rank(_load(runner.lora_manager, adapters))
    for req_id, adapter in wanted.items() if errors else ():
        if error := errors.get(adapter.lora_int_id):
            runner.request_errors.fail(req_id, error)
            state.remove_request(req_id)
            state.add_request(req_id, runner.req_states.req_id_to_index[req_id], None)


def _load(manager: "WorkerLoRAManager", adapters: dict[int, LoRARequest]) -> _Errors:
    errors = {}
    for adapter_id, adapter in adapters.items():
        try:
            manager.add_adapter(adapter)
        except Exception as e:
            logger.exception("Cannot load the adapter %r.", adapter.lora_name)
            if not adapter.load_inplace:  # It may be half there, and hide a mended one.
                manager.remove_adapter(adapter_id)
            errors[adapter_id] = RequestError(
                "adapter_error",
                f"Cannot load the adapter {adapter.lora_name!r}: {describe(e)}",
                retryable=isinstance(e, MemoryError | torch.OutOfMemoryError),
            )
    return errors


def _on_any_rank(own: _Errors) -> _Errors:
    """The errors of all tensor-parallel ranks, as a folder may be on one node only."""
    group = get_tp_group()
    if group.world_size == 1:
        return own
    count = torch.tensor([len(own)])
    torch.distributed.all_reduce(count, group=group.cpu_group)
    if not count:
        return own
    by_rank: list[_Errors] = [{}] * group.world_size
    torch.distributed.all_gather_object(by_rank, own, group=group.cpu_group)
    return {i: error for errors in reversed(by_rank) for i, error in errors.items()}
