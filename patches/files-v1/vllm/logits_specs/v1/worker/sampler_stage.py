# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs per-request logits processors, as the last stage of either runner's sampler."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import torch

from vllm.config import VllmConfig
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.constraints.v1.config import (
    PerTokenizer,
    make_vocabulary,
    recipe_of,
    unsupported_feature,
)
from vllm.containment.v1.worker.request_errors import RequestErrors
from vllm.distributed import get_tp_group
from vllm.logits_specs import Registry
from vllm.logits_specs.runtime.chain import Chain, ProcessorFailure, as_failure
from vllm.logits_specs.v1.failures import report
from vllm.logits_specs.v1.worker.chained import ChainedSequence, process_sequences
from vllm.logits_specs.v1.worker.masked import (
    Bitmask,
    GrammarKernel,
    MaskedSequence,
    as_masked,
    mask_sequences,
)
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData
from vllm.v1.worker.gpu.sample.logits_processor.interface import (
    LogitsContext,
    LogitsProcessor,
)

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

_Sequence = MaskedSequence | ChainedSequence


class _Batch(Protocol):
    """Either runner's input batch."""

    req_ids: list[str]


class RequestLogitsProcessors(LogitsProcessor):
    """In each step the runner calls `begin_step`, then samples, then `end_step`."""

    def __init__(self, vllm_config: VllmConfig, errors: RequestErrors) -> None:
        self._vllm_config = vllm_config
        self._errors = errors
        self._sequences: dict[str, _Sequence] = {}
        self._slots: dict[int, _Sequence] = {}
        allowed = vllm_config.model_config.allowed_logits_processors or ()
        self._of_adapters = PerTokenizer(
            lambda recipe: Registry(make_vocabulary(vllm_config, recipe), allowed)
        )
        # For this step only.
        self._from_core: dict[str, Bitmask] = {}
        self._kernel: GrammarKernel | None = None

    @cached_property
    def _builtins(self) -> Registry:
        """What every rank needs. It imports nothing, so it cannot fail on just one."""
        return Registry(make_vocabulary(self._vllm_config))

    @cached_property
    def _registry(self) -> Registry:
        """Applies the allow-list again: not every front end checks it."""
        allowed = self._vllm_config.model_config.allowed_logits_processors or ()
        return Registry(self._builtins.vocabulary, allowed)

    def _registry_for(self, params: SamplingParams) -> Registry:
        recipe = recipe_of(params)
        return self._of_adapters[recipe] if recipe else self._registry

    def start(self, slot: int, request: NewRequestData) -> None:
        """Take in a request that is new, or back after preemption."""
        self._slots.pop(slot, None)
        params, req_id = request.sampling_params, request.req_id
        if params is None or not params.logits_processors:
            return
        if feature := unsupported_feature(self._vllm_config):
            message = f"logits_processors is not supported with {feature}."
            self._fail(req_id, ProcessorFailure(message))
            return
        if req_id not in self._sequences:
            self._sequences[req_id] = self._new_sequence(request, params)
        self._slots[slot] = sequence = self._sequences[req_id]
        if isinstance(sequence, ChainedSequence):
            sequence.output = list(request.prefill_token_ids[request.prompt_len :])

    def finish(self, req_ids: Collection[str]) -> None:
        """Release these requests' processors."""
        if self._sequences and req_ids:
            for req_id in req_ids:
                self._sequences.pop(req_id, None)
            self._slots = {
                slot: sequence
                for slot, sequence in self._slots.items()
                if sequence.req_id in self._sequences
            }

    def begin_step(
        self,
        output: GrammarOutput | None,
        gpu_worker: "StructuredOutputsWorker | None" = None,
        batch: "InputBatch | None" = None,
    ) -> None:
        """Note the core's masks. The GPU runner also lends its kernel for masks."""
        if self._slots and gpu_worker and batch:
            self._kernel = GrammarKernel(gpu_worker, batch)
        if output is None or not self._sequences:
            return
        req_ids, bitmask = output.structured_output_request_ids, output.grammar_bitmask
        blocks = bitmask.reshape(len(req_ids), -1, bitmask.shape[1])
        for index, req_id in enumerate(req_ids):
            if req_id in self._sequences:
                self._from_core[req_id] = blocks[index]

    def end_step(self, batch: _Batch, sampled_token_ids: torch.Tensor) -> None:
        """Note the tokens, and fail the requests that a model's own sampler skipped."""
        self._from_core, self._kernel = {}, None
        tokens = None
        for place, req_id in enumerate(batch.req_ids if self._sequences else ()):
            sequence = self._sequences.get(req_id)
            if sequence and not sequence.visited:
                message = "This model's sampler ignores logits_processors."
                self._fail(req_id, ProcessorFailure(message))
            elif isinstance(sequence, ChainedSequence) and sequence.awaits_token:
                if tokens is None:
                    tokens = sampled_token_ids[:, :1].to(torch.int64, copy=True)
                sequence.last_token, sequence.awaits_token = tokens[place], False

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        if not sampling_params.logits_processors:
            self._slots.pop(req_idx, None)
        return req_idx in self._slots

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        if not self._slots:
            return logits
        masked: dict[int, MaskedSequence] = {}
        chained: dict[int, ChainedSequence] = {}
        for place, slot in enumerate(ctx.idx_mapping_np.tolist()):
            if (sequence := self._slots.get(slot)) is None:
                continue
            sequence.visited = True
            if isinstance(sequence, MaskedSequence):
                masked[place] = sequence
            else:
                chained[place] = sequence
        if masked:
            try:
                mask_sequences(masked, self._from_core, self._kernel, logits, ctx)
            except Exception as e:  # No memory is left for it.
                for each in masked.values():
                    self._fail(each.req_id, as_failure(None, e))
        if chained:
            process_sequences(chained, logits, ctx, self._fail)
            self._share_errors([each.req_id for each in chained.values()])
        return logits

    def _new_sequence(
        self, request: NewRequestData, params: SamplingParams
    ) -> _Sequence:
        """The request's state. If its chain cannot be built, the request fails."""
        config, entries = self._vllm_config.model_config, self._to_build(request)
        if masked := as_masked(request.req_id, params, entries, self._builtins, config):
            return masked
        reports_scores = config.logprobs_mode in PROCESSED_LOGPROBS_MODES
        chained = ChainedSequence(
            request.req_id,
            params,
            list(request.prefill_token_ids[: request.prompt_len]),
            keeps_scores=reports_scores and params.num_logprobs is not None,
        )
        try:
            if get_tp_group().is_first_rank:
                chained.chain = self._new_chain(request, chained)
        except ProcessorFailure as e:
            self._fail(request.req_id, e)
        except Exception as e:
            self._fail(request.req_id, as_failure(None, e))
        return chained

    def _to_build(self, request: NewRequestData) -> Sequence[object]:
        """The request's processors that the worker must build."""
        assert request.sampling_params is not None
        return request.sampling_params.logits_processors or ()

    def _new_chain(self, request: NewRequestData, sequence: ChainedSequence) -> Chain:
        """The sequence's chain. Raises `ProcessorFailure` if it cannot be built."""
        return Chain(self._registry_for(sequence.params), self._to_build(request))

    def _share_errors(self, req_ids: list[str]) -> None:
        """Under an external launcher, each rank has a scheduler that must agree.

        Each has its own ids for the requests, too, so errors go by order in the batch.
        """
        backend = self._vllm_config.parallel_config.distributed_executor_backend
        if backend == "external_launcher":
            own = [self._errors.get(req_id) for req_id in req_ids]
            shared = get_tp_group().broadcast_object(own)
            for req_id, error in zip(req_ids, shared, strict=True):
                if error is not None:
                    self._errors.fail(req_id, error)

    def _fail(self, req_id: str, failure: ProcessorFailure) -> None:
        if isinstance(sequence := self._sequences.get(req_id), ChainedSequence):
            sequence.chain = None
        self._errors.fail(req_id, report(req_id, failure))
