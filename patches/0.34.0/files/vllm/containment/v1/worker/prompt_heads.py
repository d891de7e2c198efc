# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Gives each row of a prompt's logits the head of its own request's adapter.

The head's kernel knows an adapter only for each row that is sampled.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, cast

import torch

if TYPE_CHECKING:
    from vllm.lora.layers.logits_processor import LogitsProcessorWithLoRA
    from vllm.v1.worker.cpu.input_batch import InputBatch as CPUInputBatch
    from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

_ComputeLogits = Callable[[torch.Tensor], torch.Tensor]
_Spans = list[tuple[slice, int]]
"""Ranges of rows of the logits, each with the slot of its adapter."""

prompt_spans: ContextVar[_Spans | None] = ContextVar("prompt_spans", default=None)
"""The adapters' rows while the logits of prompts are computed; else None."""


def prompt_logits_fn(
    runner: "GPUModelRunner | StandaloneCPUModelRunner",
    hidden_states: torch.Tensor,
    batch: "InputBatch | CPUInputBatch",
) -> _ComputeLogits:
    """The model's `compute_logits`, for any slice of the rows of `hidden_states`."""
    compute_logits = cast(_ComputeLogits, runner.model.compute_logits)
    if runner.lora_config is None:
        return compute_logits

    def compute(rows: torch.Tensor) -> torch.Tensor:
        offset = rows.storage_offset() - hidden_states.storage_offset()
        first = int(offset) // hidden_states.stride(0)
        before = prompt_spans.set(_spans(runner, batch, first, len(rows)))
        try:
            return compute_logits(rows)
        finally:
            prompt_spans.reset(before)

    return compute


def add_prompt_heads(
    head: "LogitsProcessorWithLoRA",
    logits: torch.Tensor,
    hidden_states: torch.Tensor,
    spans: _Spans,
) -> torch.Tensor:
    """The base head's `logits` without padding, plus what each span's adapter adds."""
    logits = logits[:, : head.base_layer.vocab_size]
    for rows, slot in spans:
        down, up = head.lora_a_stacked[slot, 0], head.lora_b_stacked[slot, 0]
        reduced = hidden_states[rows].to(down.dtype) @ down.T
        logits[rows].addmm_(reduced.to(logits.dtype), up.T.to(logits.dtype))
    return logits


def _spans(
    runner: "GPUModelRunner | StandaloneCPUModelRunner",
    batch: "InputBatch | CPUInputBatch",
    first: int,
    count: int,
) -> _Spans:
    """The spans of the prompts with an adapter, in `count` rows from row `first` on."""
    slots = runner.lora_manager._adapter_manager._last_slot_layout or ()
    adapter_ids = runner.lora_state.lora_ids[batch.idx_mapping_np]
    is_prompt = batch.num_computed_prefill_tokens_np < batch.prefill_len_np
    starts = (batch.query_start_loc_np - first).clip(0, count).tolist()
    return [
        (slice(starts[i], starts[i + 1]), slots.index(adapter_id))
        for i, adapter_id in enumerate(adapter_ids.tolist())
        if adapter_id and is_prompt[i] and starts[i] < starts[i + 1]
    ]
