# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The worker's part for requests with a processor that must see each token there.

Reading the token waits for the device. Every tensor-parallel rank samples for itself,
so the first one runs the processors and sends its rows to the others.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from vllm.compat import is_stop_id
from vllm.distributed import GroupCoordinator, get_tp_group
from vllm.logits_specs.runtime.chain import (
    BELOW_THE_BUDGET,
    Chain,
    Job,
    ProcessorFailure,
    as_failure,
    run_chains,
)
from vllm.logits_specs.runtime.randomness import Seed
from vllm.sampling_params import SamplingParams
from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.v1.core.sched.utils import check_sequence_repetition
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext

Fail = Callable[[str, ProcessorFailure], None]


@dataclass
class ChainedSequence:
    """Outlives its slot, which a preempted request gives up."""

    req_id: str
    params: SamplingParams
    prompt: list[int]
    seed: Seed
    keeps_scores: bool
    """Whether the request reports logprobs as they are after its processors."""
    output: list[int] = field(default_factory=list)
    chain: Chain | None = None
    """None on the ranks that only receive the result, and after a failure."""
    visited: bool = False

    # The scheduler can drop a step's token and ask again, as when it resets the prefix
    # cache. Masks can be asked twice. For other processors, the step's result is kept.
    last_call: int = -1
    """The number of output tokens at the last call."""
    last_scores: torch.Tensor | None = None
    """On the host, and only with `keeps_scores`."""
    last_token: torch.Tensor | None = None
    awaits_token: bool = False

    def has_ended(self) -> bool:
        """Whether the last token ended it. Async scheduling runs a step more."""
        if not self.output:
            return False
        params, last = self.params, self.output[-1]
        return (
            last == params.eos_token_id
            or is_stop_id(params, last)
            or len(self.output) == params.max_tokens
            or (
                params.repetition_detection is not None
                and len(self.output) >= params.min_tokens
                and check_sequence_repetition(self.output, params.repetition_detection)
            )
        )


def process_sequences(
    sequences: Mapping[int, ChainedSequence],
    logits: torch.Tensor,
    ctx: LogitsContext,
    fail: Fail,
) -> None:
    """Process the rows of the sequences, which are keyed by their place in `ctx`."""
    rows, group = list(sequences), get_tp_group()
    with gpu_sync_allowed():
        if len(logits) > len(ctx.idx_mapping_np):
            rows = _reject_drafts(ctx, rows)
        if group.is_first_rank:
            by_row = dict(zip(rows, sequences.values(), strict=True))
            try:
                _process_rows(by_row, logits, ctx, fail)
            except Exception as e:  # The other ranks are waiting for the rows.
                for row, sequence in by_row.items():
                    fail(sequence.req_id, as_failure(None, e))
                    logits[row] = 0
        if group.world_size > 1:
            _broadcast_rows(group, logits, rows)


def _reject_drafts(ctx: LogitsContext, places: list[int]) -> list[int]:
    """Make these requests sample from their first row alone, and return those rows.

    A processor cannot take a token back. Under speculation `ctx.input_ids` holds the
    drafts that are about to be verified, and verification rejects a draft of -1.
    """
    is_draft = ctx.expanded_local_pos > 0
    ours = torch.isin(ctx.expanded_idx_mapping, ctx.idx_mapping[places])
    ctx.input_ids.masked_fill_(ours & is_draft, -1)
    return (ours & ~is_draft).nonzero().flatten().tolist()


def _broadcast_rows(
    group: GroupCoordinator, logits: torch.Tensor, rows: list[int]
) -> None:
    """Send the first rank's rows. In place, so that no rank can run out of memory."""
    # With PyNCCL, `group.broadcast` would make PyTorch open a second communicator.
    # Without it, PyTorch's is the one that the engine uses.
    communicator = group.device_communicator
    pynccl = getattr(communicator, "pynccl_comm", communicator)
    is_usable = pynccl is not None and not getattr(pynccl, "disabled", False)
    sender = communicator if communicator and is_usable else group
    for _, run in itertools.groupby(enumerate(rows), lambda pair: pair[1] - pair[0]):
        adjacent = [row for _, row in run]
        sender.broadcast(logits[adjacent[0] : adjacent[-1] + 1], src=0)


def _process_rows(
    sequences: Mapping[int, ChainedSequence],
    logits: torch.Tensor,
    ctx: LogitsContext,
    fail: Fail,
) -> None:
    """Run the chain of each row's sequence, if the row yields a new token."""
    inputs = torch.stack([ctx.pos, ctx.input_ids.long()], dim=1).tolist()
    jobs = []
    for row, sequence in sequences.items():
        position, token_id = inputs[row]
        try:
            if sequence.chain and _needs_processing(
                sequence, position, token_id, logits[row]
            ):
                jobs.append(Job(row, sequence.chain, sequence.prompt, sequence.output))
        except ProcessorFailure as e:
            fail(sequence.req_id, e)
            logits[row] = 0

    for row, failure in run_chains(jobs, logits).items():
        fail(sequences[row].req_id, failure)
    for job in jobs:
        sequence, scores = sequences[job.row], logits[job.row]
        sequence.last_call = len(job.output)
        if job.chain.only_masks:
            continue
        if sequence.params.thinking_token_budget is not None:
            peak = scores.amax()  # The budget must outbid a processor's forced token.
            scores -= peak * (peak > BELOW_THE_BUDGET)
        if sequence.keeps_scores:
            sequence.last_scores = scores.to("cpu", copy=True)
        else:
            sequence.awaits_token = True


def _needs_processing(
    sequence: ChainedSequence, position: int, token_id: int, scores: torch.Tensor
) -> bool:
    """Whether this row yields a new token, after bringing the history up to date.

    Raises `ProcessorFailure` if the engine's position does not continue the history.
    """
    count = position + 1 - len(sequence.prompt)
    if count < len(sequence.output):
        return False  # A chunk of an unfinished prefill.
    if count == len(sequence.output) + 1:
        sequence.output.append(token_id)
    if count == sequence.last_call and sequence.last_scores is not None:
        scores.copy_(sequence.last_scores)
        return False
    if count == sequence.last_call and sequence.last_token is not None:
        scores.fill_(-torch.inf).index_fill_(0, sequence.last_token, 0)
        return False
    if count != len(sequence.output) or count < sequence.last_call:
        raise ProcessorFailure(
            "logits_processors cannot follow this sequence: the engine went back or "
            "ahead by several tokens. Send the request again."
        )
    return not sequence.has_ended()
