# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs batched processors, each once for all its rows, and keeps them to the rules."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import torch

from vllm.constraints.masks.bitmask import MAX_SCORE

from ..batched import Batch, BatchedProcessor, Member
from ..registry import BANS, BUILTINS, Registry, is_batched
from ..spec import ProcessorLabel, spec_name
from .chain import (
    BELOW_THE_BUDGET,
    ProcessorFailure,
    as_failure,
    check_result,
    failure_at_peak,
)
from .layout import Layout, Rows
from .randomness import Loan, RandomState, Seed
from .watch import running

_CELLS_ON_A_DEVICE, _CELLS_ON_THE_HOST = 6 << 20, 1 << 20
"""How many scores one call gets, each of which may take 40 bytes of scratch memory. A
token of the history counts as two. On the host, less stays within the CPU's cache."""


class BatchedStep(NamedTuple):
    label: ProcessorLabel
    member: Member

    @property
    def is_builtin(self) -> bool:
        return self.label.name in BUILTINS


class BatchedSteps:
    """One sequence's batched processors. Raises `ProcessorFailure` if one fails."""

    def __init__(
        self,
        registry: Registry,
        processors: Sequence[object],
        seed: Seed,
        prompt_length: int,
    ) -> None:
        self.bans: list[BatchedStep] = []
        """These run before the sequence's chain."""
        self.samplers: list[BatchedStep] = []
        """These run after it, and so see only the tokens that may come."""
        for position, entry in enumerate(processors):
            if not is_batched(entry):
                continue
            label = ProcessorLabel(position, spec_name(entry))
            state = None if label.name in BUILTINS else seed.state_for(position)
            try:
                with Loan() as loan, loan.to(state), running(label):
                    processor = registry.build_for(entry, seed.value)
            except BaseException as e:
                raise as_failure(label, e) from None
            assert isinstance(processor, BatchedProcessor)
            member = Member(processor, prompt_length, seed.stream_for(position))
            steps = self.bans if label.name in BANS else self.samplers
            steps.append(BatchedStep(label, member))


class Peak(NamedTuple):
    """A row's highest score after a processor that may leave no token."""

    score: float
    drafts: float
    output_length: float
    last_id: float


class Outcome:
    """What went wrong in `run_batched`, or may have. Sequences go by their place."""

    def __init__(self) -> None:
        self.failures: dict[int, ProcessorFailure] = {}
        self.peaks: list[torch.Tensor] = []
        """On the device: blocks that have a `Peak` in each line."""
        self.sources: list[tuple[int, ProcessorLabel]] = []
        """For each of those lines, the place and the processor."""


def run_batched(
    steps: Mapping[int, Sequence[BatchedStep]], logits: torch.Tensor, layout: Layout
) -> Outcome:
    """Change the rows of the sequences at these places, without waiting."""
    outcome = Outcome()
    for group in _by_class(steps):
        places = [place for place in sorted(group) if place not in outcome.failures]
        for part in _in_parts(places, logits, layout):
            _run({place: group[place] for place in part}, logits, layout, outcome)
    return outcome


def run_batched_now(
    steps: Mapping[int, Sequence[BatchedStep]], logits: torch.Tensor, layout: Layout
) -> dict[int, ProcessorFailure]:
    """`run_batched` without drafts. It waits, and returns each place's failure."""
    outcome = run_batched(steps, logits, layout)
    lines = [Peak(*line) for block in outcome.peaks for line in block.tolist()]
    for (place, label), peak in zip(outcome.sources, lines, strict=True):
        if failure := failure_at_peak(label, peak.score):
            outcome.failures.setdefault(place, failure)
    return outcome.failures


def _by_class(
    steps: Mapping[int, Sequence[BatchedStep]],
) -> Iterator[dict[int, BatchedStep]]:
    """Groups of steps of one class, in an order that keeps each sequence's.

    A class comes only once, unless sequences list their processors in other orders.
    """

    def kind(step: BatchedStep) -> type:
        return type(step.member.processor)

    left = {place: deque(each) for place, each in steps.items()}
    while left := {place: queue for place, queue in left.items() if queue}:
        later = {kind(step) for queue in left.values() for step in list(queue)[1:]}
        heads = {place: kind(queue[0]) for place, queue in left.items()}
        chosen = min(heads.values(), key=later.__contains__)
        yield {p: left[p].popleft() for p, head in heads.items() if head is chosen}


def _in_parts(
    places: list[int], logits: torch.Tensor, layout: Layout
) -> Iterator[list[int]]:
    """The places in runs, none of which takes too much scratch memory."""
    most = _CELLS_ON_THE_HOST if logits.is_cpu else _CELLS_ON_A_DEVICE
    part, rows, width = list[int](), 0, 0
    for place in places:
        own_rows = layout.max_rows[place]
        own_width = max(logits.shape[1], 2 * layout.max_lengths[place])
        if part and (rows + own_rows) * max(width, own_width) > most:
            yield part
            part, rows, width = [], 0, 0
        part.append(place)
        rows, width = rows + own_rows, max(width, own_width)
    if part:
        yield part


def _run(
    steps: dict[int, BatchedStep],
    logits: torch.Tensor,
    layout: Layout,
    outcome: Outcome,
) -> None:
    """One call of the steps' class. If a user's raises, each sequence gets its own."""
    first = next(iter(steps.values()))
    try:
        rows = Rows(layout, list(steps))
        batch = Batch([steps[place].member for place in rows.places], rows)
        block = logits[rows.index]
        process = _process_builtin if first.is_builtin else _process_own
        peaks = process(first, block, batch)
        if not isinstance(rows.index, slice):
            logits[rows.index] = block
        if peaks is not None:
            rest = rows.drafts, batch.output_lengths, layout.last_ids[rows.index, None]
            outcome.peaks.append(torch.cat([peaks, *(c.float() for c in rest)], 1))
            outcome.sources += [(place, steps[place].label) for place in rows.places]
        return
    except BaseException as e:
        failures = {place: as_failure(step.label, e) for place, step in steps.items()}
    if first.is_builtin or len(steps) == 1:
        outcome.failures |= failures
        return
    for place, step in steps.items():
        _run({place: step}, logits, layout, outcome)


def _process_builtin(
    step: BatchedStep, block: torch.Tensor, batch: Batch
) -> torch.Tensor | None:
    """Each row's highest score, if it could be left without a token."""
    step.member.processor.process(block, batch)
    if step.label.name not in BANS:
        return None
    peaks = block.amax(1, keepdim=True)
    block[:, :1].masked_fill_(peaks <= -MAX_SCORE, 0)  # The sampler needs a sound row.
    return peaks


def _process_own(step: BatchedStep, block: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Each row's highest score. Masked ids stay masked, and a failed row becomes 0."""
    kind = type(step.member.processor)
    with Loan() as loan, loan.to(_random_state_of(kind)), running(step.label):
        result = check_result(kind.process(block.clone(), batch), block)
    masked = block.isneginf()
    block.copy_(result).masked_fill_(masked, -math.inf).clamp_(max=MAX_SCORE)
    peaks = block.amax(1, keepdim=True)
    block.sub_(peaks * (peaks > BELOW_THE_BUDGET))
    block.masked_fill_(~(peaks > -MAX_SCORE), 0)
    return peaks


@cache
def _random_state_of(kind: type) -> RandomState:
    """What the global generators hold while the class runs: the same on every rank."""
    return RandomState(f"{kind.__module__}:{kind.__qualname__}".encode())
