# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs per-request logits processors, as the last stage of either runner's sampler."""

import random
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
from vllm.logits_specs.registry import BUILTINS, is_batched
from vllm.logits_specs.runtime.batches import BatchedSteps
from vllm.logits_specs.runtime.chain import Chain, ProcessorFailure, as_failure
from vllm.logits_specs.runtime.randomness import Seed
from vllm.logits_specs.spec import spec_name
from vllm.logits_specs.v1.failures import report
from vllm.logits_specs.v1.stalls import watch_this_worker
from vllm.logits_specs.v1.worker.batched import (
    BatchedSequence,
    BatchedSequences,
    CheckTokens,
)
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
        # As the front ends learn it. The core gives its config another after starting.
        self._instance_id = vllm_config.instance_id
        self._errors = errors
        self._sequences: dict[str, _Sequence] = {}
        self._slots: dict[int, _Sequence] = {}
        self._batched = BatchedSequences(vllm_config, self._fail)
        self._on_every_rank: set[str] = set()
        """The requests with a user's batched processor, which may fail on only one."""
        # Every rank draws the same, and the engine's own generators are left alone.
        self._fresh_seeds = random.Random(vllm_config.model_config.seed)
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
        watch_this_worker(self._instance_id)
        return Registry(self._builtins.vocabulary, allowed)

    def _registry_for(self, params: SamplingParams) -> Registry:
        registry, recipe = self._registry, recipe_of(params)
        return self._of_adapters[recipe] if recipe else registry

    def read_tokens_from(self, token_ids: torch.Tensor) -> None:
        """Take the runner's table of each slot's prompt and output."""
        self._batched.token_ids = token_ids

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
            seed = Seed.of(params.seed, self._fresh_seeds)
            self._sequences[req_id] = self._new_sequence(request, params, seed)
            self._start_batched(request, params, seed)
        self._slots[slot] = sequence = self._sequences[req_id]
        if isinstance(sequence, ChainedSequence):
            sequence.output = list(request.prefill_token_ids[request.prompt_len :])

    def finish(self, req_ids: Collection[str]) -> None:
        """Release these requests' processors."""
        if self._sequences and req_ids:
            for req_id in req_ids:
                self._sequences.pop(req_id, None)
                self._batched.by_id.pop(req_id, None)
                self._on_every_rank.discard(req_id)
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
            self._batched.begin_step(batch)
        if output is None or not self._sequences:
            return
        req_ids, bitmask = output.structured_output_request_ids, output.grammar_bitmask
        blocks = bitmask.reshape(len(req_ids), -1, bitmask.shape[1])
        for index, req_id in enumerate(req_ids):
            if req_id in self._sequences:
                self._from_core[req_id] = blocks[index]

    def end_step(self, batch: _Batch, sampled_token_ids: torch.Tensor) -> CheckTokens:
        """Note the tokens, and fail the requests that a model's own sampler skipped.

        The runner must call the result with the step's output.
        """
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
        return self._batched.end_step()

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
        req_ids = {place: each.req_id for place, each in (masked | chained).items()}
        self._batched.apply(req_ids, logits, ctx, bans=True)
        if chained:
            process_sequences(chained, logits, ctx, self._fail)
        self._after_all_bans(logits, ctx)
        self._batched.apply(req_ids, logits, ctx, bans=False)
        self._share_errors(list(req_ids.values()), has_chains=bool(chained))
        return logits

    def _after_all_bans(self, logits: torch.Tensor, ctx: LogitsContext) -> None:
        """A subclass's last changes before the samplers."""

    def _start_batched(
        self, request: NewRequestData, params: SamplingParams, seed: Seed
    ) -> None:
        """Build the request's batched processors, or fail it if one cannot be built."""
        req_id, entries = request.req_id, params.logits_processors or ()
        names = {spec_name(entry) for entry in entries if is_batched(entry)}
        if has_own := bool(names - BUILTINS.keys()):
            self._on_every_rank.add(req_id)
        try:
            registry = self._registry_for(params) if has_own else self._builtins
            steps = BatchedSteps(registry, entries, seed, request.prompt_len)
        except ProcessorFailure as e:
            self._fail(req_id, e)
        except Exception as e:
            self._fail(req_id, as_failure(None, e))
        else:
            if names:
                self._batched.by_id[req_id] = BatchedSequence(req_id, params, steps)

    def _new_sequence(
        self, request: NewRequestData, params: SamplingParams, seed: Seed
    ) -> _Sequence:
        """The request's state. If its chain cannot be built, the request fails."""
        config = self._vllm_config.model_config
        entries = [each for each in self._to_build(request) if not is_batched(each)]
        if masked := as_masked(request.req_id, params, entries, self._builtins, config):
            return masked
        reports_scores = config.logprobs_mode in PROCESSED_LOGPROBS_MODES
        chained = ChainedSequence(
            request.req_id,
            params,
            list(request.prefill_token_ids[: request.prompt_len]),
            seed=seed,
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
        registry = self._registry_for(sequence.params)
        return Chain(registry, self._to_build(request), seed=sequence.seed)

    def _share_errors(self, req_ids: list[str], has_chains: bool) -> None:
        """Fail on all ranks what has failed on one, where they could differ.

        Under an external launcher, each rank has a scheduler that must agree. Each has
        its own ids for the requests, too, so errors go by order in the batch.
        """
        backend = self._vllm_config.parallel_config.distributed_executor_backend
        group = get_tp_group()
        if group.world_size == 1 or (
            self._on_every_rank.isdisjoint(req_ids)
            and not (has_chains and backend == "external_launcher")
        ):
            return
        own = [self._errors.get(req_id) for req_id in req_ids]
        shared = [own] * group.world_size
        torch.distributed.all_gather_object(shared, own, group.cpu_group)
        for req_id, *errors in zip(req_ids, *shared, strict=True):
            for error in filter(None, errors):
                self._errors.fail(req_id, error)
                self._batched.by_id.pop(req_id, None)

    def _fail(self, req_id: str, failure: ProcessorFailure) -> None:
        """Its batched processors go on, so that their calls are alike on all ranks."""
        if isinstance(sequence := self._sequences.get(req_id), ChainedSequence):
            sequence.chain = None
        self._errors.fail(req_id, report(req_id, failure))
