# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs per-request logits processors, as the last stage of either runner's sampler."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import torch

from vllm.config import VllmConfig
from vllm.config.logits_specs import make_registry, unsupported_feature
from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.logits_specs import Registry
from vllm.logits_specs.runtime.chain import Chain, Job, ProcessorFailure, run_chains
from vllm.outputs import RequestError
from vllm.sampling_params import SamplingParams
from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.core.sched.utils import check_sequence_repetition
from vllm.v1.worker.gpu.sample.logits_processor.interface import (
    LogitsContext,
    LogitsProcessor,
)
from vllm.v1.worker.request_errors import RequestErrors

logger = init_logger(__name__)


@dataclass
class _Sequence:
    """Outlives its slot, which a preempted request gives up."""

    req_id: str
    params: SamplingParams
    prompt: list[int]
    output: list[int]
    chain: Chain | None = None
    """None on the ranks that only receive the result, and after a failure."""
    visited: bool = False
    last_result: tuple[int, torch.Tensor | None] | None = None
    """The number of output tokens at the last call, and what the call gave. Masks can
    be asked again, so theirs is not kept."""

    def has_ended(self) -> bool:
        """Whether the last token ended it. Async scheduling runs a step more."""
        if not self.output:
            return False
        params, last = self.params, self.output[-1]
        return (
            last == params.eos_token_id
            or last in params.stop_token_ids_set
            or len(self.output) == params.max_tokens
            or (
                params.repetition_detection is not None
                and len(self.output) >= params.min_tokens
                and check_sequence_repetition(self.output, params.repetition_detection)
            )
        )


class RequestLogitsProcessors(LogitsProcessor):
    """Every tensor-parallel rank samples for itself, so the first one runs the
    processors and sends its rows to the others."""

    def __init__(self, vllm_config: VllmConfig, errors: RequestErrors) -> None:
        self._vllm_config = vllm_config
        self._errors = errors
        self._sequences: dict[str, _Sequence] = {}
        self._slots: dict[int, _Sequence] = {}

    @cached_property
    def _registry(self) -> Registry:
        """Applies the allow-list again: not every front end checks it."""
        return make_registry(self._vllm_config)

    def start(self, slot: int, request: NewRequestData) -> None:
        """Take in a request that is new, or back after preemption."""
        self._slots.pop(slot, None)
        params = request.sampling_params
        if params is None or not params.logits_processors:
            return
        if feature := unsupported_feature(self._vllm_config):
            self._fail(
                request.req_id, f"logits_processors is not supported with {feature}."
            )
            return
        tokens, split = request.prefill_token_ids, request.prompt_len
        if (sequence := self._sequences.get(request.req_id)) is None:
            sequence = _Sequence(request.req_id, params, list(tokens[:split]), [])
            self._sequences[request.req_id] = sequence
            if get_tp_group().is_first_rank:
                try:
                    sequence.chain = Chain(self._registry, params.logits_processors)
                except Exception as e:
                    self._fail(request.req_id, e)
        sequence.output = list(tokens[split:])
        self._slots[slot] = sequence

    def finish(self, req_ids: Iterable[str]) -> None:
        """Release these requests' processors."""
        if self._sequences and req_ids:
            for req_id in req_ids:
                self._sequences.pop(req_id, None)
            self._slots = {
                slot: sequence
                for slot, sequence in self._slots.items()
                if sequence.req_id in self._sequences
            }

    def require_applied(self, req_ids: list[str]) -> None:
        """After sampling, fail the requests that a model's own sampler passed over."""
        for req_id in req_ids if self._sequences else ():
            if (sequence := self._sequences.get(req_id)) and not sequence.visited:
                self._fail(req_id, "This model's sampler ignores logits_processors.")

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        if not sampling_params.logits_processors:
            self._slots.pop(req_idx, None)
        return req_idx in self._slots

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        if not self._slots:
            return logits
        slots = ctx.idx_mapping_np.tolist()
        places = [place for place, slot in enumerate(slots) if slot in self._slots]
        if not places:
            return logits
        sequences = [self._slots[slots[place]] for place in places]
        for sequence in sequences:
            sequence.visited = True

        with gpu_sync_allowed():
            rows = places if len(logits) == len(slots) else _reject_drafts(ctx, places)
            group = get_tp_group()
            if group.is_first_rank:
                known = torch.stack([ctx.pos, ctx.input_ids.long()], dim=1).tolist()
                _process_rows(
                    dict(zip(rows, sequences, strict=True)), known, logits, self._fail
                )
            if group.world_size > 1:
                logits[rows] = group.broadcast(logits[rows])

        self._share_errors()
        return logits

    def _share_errors(self) -> None:
        """Under an external launcher, each rank has a scheduler that must agree."""
        backend = self._vllm_config.parallel_config.distributed_executor_backend
        if backend == "external_launcher":
            shared = get_tp_group().broadcast_object(self._errors.take())
            for req_id, error in (shared or {}).items():
                self._errors.fail(req_id, error)

    def _fail(self, req_id: str, cause: Exception | str) -> None:
        report = f"{cause}\n{getattr(cause, 'trace', '')}".rstrip()
        logger.warning("Request %s failed: %s", req_id, report)
        if sequence := self._sequences.get(req_id):
            sequence.chain = None
        self._errors.fail(req_id, RequestError("validation_error", str(cause)))


def _reject_drafts(ctx: LogitsContext, places: list[int]) -> list[int]:
    """Make these requests sample from their first row alone, and return those rows.

    A processor cannot take a token back. Under speculation `ctx.input_ids` holds the
    drafts that are about to be verified, and verification rejects a draft of -1.
    """
    is_draft = ctx.expanded_local_pos > 0
    ours = torch.isin(ctx.expanded_idx_mapping, ctx.idx_mapping[places])
    ctx.input_ids.masked_fill_(ours & is_draft, -1)
    return (ours & ~is_draft).nonzero().flatten().tolist()


def _process_rows(
    sequences: dict[int, _Sequence],
    inputs: list[list[int]],
    logits: torch.Tensor,
    fail: Callable[[str, Exception], None],
) -> None:
    """Process each sequence's row, given the position and id of its last token."""
    jobs = []
    for row, sequence in sequences.items():
        position, token_id = inputs[row]
        try:
            if sequence.chain and _needs_processing(
                sequence, position, token_id, logits, row
            ):
                jobs.append(Job(row, sequence.chain, sequence.prompt, sequence.output))
        except ProcessorFailure as e:
            fail(sequence.req_id, e)
            logits[row] = 0

    for row, failure in run_chains(jobs, logits).items():
        fail(sequences[row].req_id, failure)
    for job in jobs:
        result = None if job.chain.only_masks else logits[job.row].clone()
        sequences[job.row].last_result = (len(job.output), result)


def _needs_processing(
    sequence: _Sequence, position: int, token_id: int, logits: torch.Tensor, row: int
) -> bool:
    """Whether this row yields a new token, after bringing the history up to date.

    Raises `ProcessorFailure` if the engine's position does not continue the history.
    """
    count = position + 1 - len(sequence.prompt)
    if count < len(sequence.output):
        return False  # A chunk of an unfinished prefill.
    if count == len(sequence.output) + 1:
        sequence.output.append(token_id)
    last = sequence.last_result
    if last and count == last[0] and last[1] is not None:
        # The scheduler dropped that step's token, as when it resets the prefix cache.
        logits[row] = last[1]
        return False
    if count != len(sequence.output) or (last and count < last[0]):
        raise ProcessorFailure(
            "logits_processors cannot follow this sequence: the engine went back or "
            "ahead by several tokens. Send the request again."
        )
    return not sequence.has_ended()
