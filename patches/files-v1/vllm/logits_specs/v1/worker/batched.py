# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The worker's part for batched processors. Every rank runs them, and none waits."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from vllm.compat import is_stop_id
from vllm.config import VllmConfig
from vllm.logits_specs.runtime.batches import BatchedSteps, Peak, run_batched
from vllm.logits_specs.runtime.chain import failure_at_peak
from vllm.logits_specs.runtime.layout import Layout
from vllm.logits_specs.spec import ProcessorLabel
from vllm.logits_specs.v1.failures import report
from vllm.logits_specs.v1.worker.chained import Fail
from vllm.sampling_params import SamplingParams
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch

CheckTokens = Callable[[ModelRunnerOutput], None]
"""Adds errors to a step's output, once its tokens are on the host. For any thread."""


class BatchedSequence(NamedTuple):
    req_id: str
    params: SamplingParams
    steps: BatchedSteps


class BatchedSequences:
    """Those of one worker, which outlive their slots."""

    token_ids: torch.Tensor
    """The runner's table of each slot's tokens."""

    def __init__(self, vllm_config: VllmConfig, fail: Fail) -> None:
        self.by_id: dict[str, BatchedSequence] = {}
        self._fail = fail
        speculation = vllm_config.speculative_config
        self._most_rows = 1 + (speculation.num_speculative_tokens if speculation else 0)
        self._is_adaptive = speculation and speculation.enable_adaptive_verification
        # For this step only.
        self._batch: InputBatch | None = None
        self._peaks: list[torch.Tensor] = []
        self._sources: list[tuple[BatchedSequence, ProcessorLabel]] = []

    def begin_step(self, batch: "InputBatch | None") -> None:
        """A runner that has drafts passes its batch."""
        self._batch = batch

    def apply(
        self,
        req_ids: Mapping[int, str],
        logits: torch.Tensor,
        ctx: LogitsContext,
        *,
        bans: bool,
    ) -> None:
        """Run the bans, or the samplers, of the requests at these places in `ctx`."""
        own = {
            at: self.by_id[each] for at, each in req_ids.items() if each in self.by_id
        }
        steps = {
            at: s.steps.bans if bans else s.steps.samplers for at, s in own.items()
        }
        if not any(steps.values()):
            return
        outcome = run_batched(steps, logits, self._layout(ctx))
        for place, failure in outcome.failures.items():
            del self.by_id[own[place].req_id]
            self._fail(own[place].req_id, failure)
        self._peaks += outcome.peaks
        self._sources += [(own[place], label) for place, label in outcome.sources]

    def end_step(self) -> CheckTokens:
        """What fails the requests whose rows had no token left, or NaN.

        Those rows' highest scores go to the host ahead of the step's tokens.
        """
        peaks, sources = self._peaks, self._sources
        self._batch, self._peaks, self._sources = None, [], []
        if not peaks:
            return lambda output: None
        return partial(_check, sources, torch.cat(peaks).to("cpu", non_blocking=True))

    def _layout(self, ctx: LogitsContext) -> Layout:
        slots = ctx.idx_mapping_np.tolist()
        if len(ctx.pos) == len(slots):
            rows = [1] * len(slots)
        elif self._batch is None or self._is_adaptive:  # The device shares them out.
            rows = [self._most_rows] * len(slots)
        else:  # `ctx` may cover only part of the batch.
            counts = np.diff(self._batch.cu_num_logits_np).tolist()
            by_slot = dict(
                zip(self._batch.idx_mapping_np.tolist(), counts, strict=True)
            )
            rows = [by_slot[slot] for slot in slots]
        return Layout(
            self.token_ids,
            ctx.expanded_idx_mapping,
            ctx.pos,
            ctx.input_ids,
            ctx.expanded_local_pos,
            rows,
            ctx.seq_lens_upper_bound_np.tolist(),
        )


def _check(
    sources: list[tuple[BatchedSequence, ProcessorLabel]],
    peaks: torch.Tensor,
    output: ModelRunnerOutput,
) -> None:
    errors = output.request_errors or {}
    for (sequence, label), line in zip(sources, peaks.tolist(), strict=True):
        peak, req_id = Peak(*line), sequence.req_id
        if req_id not in errors and (failure := failure_at_peak(label, peak.score)):
            tokens = output.sampled_token_ids[output.req_ids.index(req_id)]
            if _was_reached(peak, tokens, sequence.params):
                errors[req_id] = report(req_id, failure)
    output.request_errors = errors or None


def _was_reached(peak: Peak, tokens: list[int], params: SamplingParams) -> bool:
    """Whether the request has a token from that row among this step's `tokens`.

    It has none after a rejected draft, within its prompt, or past its end.
    """
    drafts = int(peak.drafts)
    earlier = [*tokens[:drafts], int(peak.last_id)] if peak.output_length else []
    return (
        drafts < len(tokens)
        and (params.max_tokens is None or peak.output_length < params.max_tokens)
        and not any(i == params.eos_token_id or is_stop_id(params, i) for i in earlier)
    )
