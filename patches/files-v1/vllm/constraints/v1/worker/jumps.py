# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Jump-forward in a model runner: makes a jump the end of its request's prefill.

`jump_on_gpu` and `jump_on_cpu` run before the runner adds and updates the step's
requests. They write only the new tokens, over whatever a dropped step has sampled in
their place.
"""

from typing import TYPE_CHECKING

import numpy as np
import torch

from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import SchedulerOutput

if TYPE_CHECKING:
    from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


def jump_on_gpu(runner: "GPUModelRunner", step: SchedulerOutput) -> None:
    """Write the step's jumps into the GPU runner, without waiting for the device."""
    if not step.jumps:
        return
    states, cached = runner.req_states, step.scheduled_cached_reqs
    rope = getattr(runner.model_state, "rope_state", None)
    num_computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
    for req_id, (start, ids) in step.jumps.items():
        slot, end = states.req_id_to_index[req_id], start + len(ids)
        _count_for_penalties(runner, slot, start, ids)
        states.all_token_ids.stage_write(slot, start, ids)
        states.total_len.stage_write_elem(slot, end)
        states.num_computed_tokens.stage_write_elem(slot, num_computed[req_id])
        states.prefill_len.np[slot] = end
        if rope is not None:  # A prefill reads M-RoPE's positions from a table.
            positions = np.arange(start - 1, end) + rope.prefill_delta.np[slot]
            for row in range(slot * rope.num_dims, (slot + 1) * rope.num_dims):
                rope.prefill_positions.stage_write(row, start - 1, positions)
    # Only once in a step, as a second time would reuse the buffers of a step in flight.
    if not step.scheduled_new_reqs:
        states.apply_staged_writes()
        runner.model_state.apply_staged_writes()


def _count_for_penalties(
    runner: "GPUModelRunner", slot: int, start: int, ids: list[int]
) -> None:
    """Count the forced ids as output, instead of those that a dropped step sampled."""
    if runner.sampler is None or not runner.sampler.penalties_state.use_penalty[slot]:
        return
    states = runner.req_states
    counts = runner.sampler.penalties_state.output_bin_counts[slot]
    # Only the device knows how many it sampled. Past them lie any ids.
    end = start + 1 + states.num_speculative_steps
    maybe_sampled = states.all_token_ids.gpu[slot, start:end].clamp(0, len(counts) - 1)
    places = torch.arange(start, start + len(maybe_sampled), device=counts.device)
    is_sampled = places < states.total_len.gpu[slot]
    counts.index_add_(0, maybe_sampled, is_sampled.to(counts.dtype), alpha=-1)
    forced = async_tensor_h2d(ids, dtype=counts.dtype, device=counts.device)
    counts.index_add_(0, forced, torch.ones_like(forced))


def jump_on_cpu(runner: "StandaloneCPUModelRunner", step: SchedulerOutput) -> None:
    """Write the step's jumps into the CPU runner.

    Nothing else needs updating: this runner's penalties read the tokens, and it takes
    the counts of computed tokens from the step.
    """
    if not step.jumps:
        return
    states = runner.req_states
    rope = getattr(runner.model_state, "rope_state", None)
    for req_id, (start, ids) in step.jumps.items():
        slot, end = states.req_id_to_index[req_id], start + len(ids)
        states.all_token_ids[slot, start:end] = torch.tensor(ids)
        states.total_len[slot] = states.prefill_len_np[slot] = end
        if rope is not None:
            positions = torch.arange(start - 1, end) + rope.prefill_delta[slot]
            rope.read_prefill_positions(slot, end)[:, start - 1 :] = positions
