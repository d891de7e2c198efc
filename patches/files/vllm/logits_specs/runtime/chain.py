# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs each sequence's processors in order, and keeps them within the rules."""

import math
import sys
import traceback
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from vllm.constraints.errors import LogitsSpecError, shorten
from vllm.constraints.masks.bitmask import MAX_SCORE, TokenMask, apply_masks
from vllm.constraints.masks.mask_budget import BudgetedMask, budget_for

from ..registry import Registry, is_batched
from ..spec import ProcessorLabel, spec_name
from .callables import Step, as_step
from .live import LiveProcessor
from .randomness import Loan, RandomState, Seed
from .watch import running

BELOW_THE_BUDGET = 1e8
"""`thinking_token_budget` forces its tokens with a score of 1e9, and must win."""


class ProcessorFailure(Exception):
    """Names the processor and the cause. Its request cannot go on."""

    trace = ""
    """As text, since a traceback would keep the whole batch alive."""
    out_of_memory = False
    """Then the request is not to blame."""
    position: int | None = None
    """The processor's place in `logits_processors`, if one of them is the cause."""


class _Elsewhere(TokenMask):
    """Keeps a batched processor's position in a chain, which passes over it."""

    padding_byte = b"\xff"

    def next_token_bitmask(self, output_ids: Sequence[int]) -> bytes:
        return b""


_NO_SEED = Seed()


class Chain:
    """One sequence's processors. Raises `ProcessorFailure` if one cannot be built.

    `stand_ins` are masks to use at these positions, instead of building the spec.
    """

    def __init__(
        self,
        registry: Registry,
        processors: Sequence[object],
        stand_ins: Mapping[int, TokenMask] | None = None,
        seed: Seed = _NO_SEED,
    ) -> None:
        self._seed = seed
        self.steps: list[tuple[ProcessorLabel, Step | TokenMask]] = []
        self.random_states: dict[int, RandomState] = {}
        """By position, for the processors that are not built in."""
        self.budget = budget_for(getattr(processors, "key", None))
        with Loan() as loan:
            for position, entry in enumerate(processors):
                stand_in = (stand_ins or {}).get(position)
                if stand_in or is_batched(entry):
                    label = ProcessorLabel(position, spec_name(entry))
                    self.steps.append((label, stand_in or _Elsewhere()))
                    continue
                if state := registry.new_random_state(entry, seed, position):
                    self.random_states[position] = state
                with loan.to(state):
                    failure = self._add_step(registry, position, entry)
                if failure:
                    self._release()
                    try:
                        raise failure
                    finally:
                        del failure  # Or it would be in a cycle with this frame.
        self.only_masks = all(isinstance(step, TokenMask) for _, step in self.steps)

    def __del__(self) -> None:
        if self.random_states and not sys.is_finalizing():
            self._release()

    def _release(self) -> None:
        """Drop the processors, whose `__del__` is their own code too."""
        with Loan() as loan, loan.to(next(iter(self.random_states.values()), None)):
            self.steps, self.random_states = [], {}

    def _add_step(
        self, registry: Registry, position: int, entry: object
    ) -> ProcessorFailure | None:
        """The failure, if any. It holds nothing of a half-built processor."""
        label = ProcessorLabel(position, spec_name(entry))
        try:
            if callable(entry):  # From a request that bypassed admission.
                entry = LiveProcessor(entry, crosses_processes=False)
            if isinstance(entry, LiveProcessor):
                label = ProcessorLabel(position, entry.name)
            with running(label):
                self.steps.append((label, self._new_step(registry, entry)))
        except BaseException as e:
            return as_failure(label, e)
        return None

    def _new_step(self, registry: Registry, entry: object) -> Step | TokenMask:
        if isinstance(entry, LiveProcessor):
            return entry.new_step()
        processor = registry.build_for(entry, self._seed.value)
        if isinstance(processor, BudgetedMask):
            processor.budget = self.budget
        return processor if isinstance(processor, TokenMask) else as_step(processor)


class Job(NamedTuple):
    """One sequence at one step: its row of the logits, and its token ids so far."""

    row: int
    chain: Chain
    prompt: list[int]
    output: list[int]


def run_chains(
    jobs: Sequence[Job], logits: torch.Tensor
) -> dict[int, ProcessorFailure]:
    """The failures by row, after changing the jobs' rows in place. A failed row is 0.

    All first processors run, then all second ones, so that masks apply together. The
    highest scores, which show a failure, come from the device in one transfer.
    """
    with Loan() as loan:
        return _run_chains(jobs, logits, loan)


def _run_chains(
    jobs: Sequence[Job], logits: torch.Tensor, loan: Loan
) -> dict[int, ProcessorFailure]:
    failures: dict[int, ProcessorFailure] = {}
    peaks: list[torch.Tensor] = []
    sources: list[tuple[int, ProcessorLabel]] = []
    this_step = object()
    for job in jobs:
        job.chain.budget.add_token(this_step)
    position = 0
    while jobs := [
        job
        for job in jobs
        if position < len(job.chain.steps) and job.row not in failures
    ]:
        masks: dict[tuple[int, ProcessorLabel], bytes] = {}
        for job in jobs:
            label, step = job.chain.steps[position]
            if isinstance(step, _Elsewhere):
                continue
            try:
                with loan.to(job.chain.random_states.get(position)):
                    if isinstance(step, TokenMask):
                        masks[job.row, label] = step.padded_bitmask(
                            job.output, logits.shape[1]
                        )
                    else:
                        with running(label):
                            peaks.append(_apply_step(step, job, logits[job.row]))
                        sources.append((job.row, label))
            except BaseException as e:
                failures[job.row] = as_failure(label, e)
        if masks:
            rows = [row for row, _ in masks]
            try:
                peaks.append(apply_masks(logits, rows, list(masks.values())))
                sources += masks
            except Exception as e:  # No memory is left for it.
                failures |= {row: as_failure(label, e) for row, label in masks}
        position += 1

    values = torch.cat(peaks).tolist() if peaks else []
    # Backwards, so that the first processor that went wrong is the one named.
    for (row, label), peak in reversed(list(zip(sources, values, strict=True))):
        if failure := failure_at_peak(label, peak):
            failures[row] = failure
    for row in failures:
        logits[row] = 0  # The sampler needs a sound row; its token is dropped.
    return failures


def _apply_step(step: Step, job: Job, logits: torch.Tensor) -> torch.Tensor:
    """The row's highest score after the step. Ids that were masked stay masked."""
    masked = logits.isneginf()
    # On a copy: a processor may keep or reshape what it is given.
    result = check_result(step(job.prompt, job.output, logits.clone()), logits)
    logits.copy_(result).masked_fill_(masked, -math.inf).clamp_(max=MAX_SCORE)
    return logits.amax(0, keepdim=True)


def check_result(result: object, logits: torch.Tensor) -> torch.Tensor:
    """What a processor made of `logits`. Raises `LogitsSpecError` for a wrong form."""
    if not isinstance(result, torch.Tensor):
        raise LogitsSpecError(f"returned {type(result)} instead of a tensor")
    if result.shape != logits.shape:
        raise LogitsSpecError(
            f"returned shape {tuple(result.shape)} instead of {tuple(logits.shape)}"
        )
    return result.detach()


def failure_at_peak(label: ProcessorLabel, peak: float) -> ProcessorFailure | None:
    """The failure, if any, that a row's highest score shows after this processor."""
    if math.isnan(peak):
        return _failure_of(label, "returned NaN")
    return no_token_left(label) if peak <= -MAX_SCORE else None


def no_token_left(label: ProcessorLabel) -> ProcessorFailure:
    """The failure of the processor after which every id is masked."""
    return _failure_of(
        label,
        "left no token to sample. Tokens that earlier processors, "
        "vocab_limit or other options (such as min_tokens) mask stay masked",
    )


def as_failure(label: ProcessorLabel | None, e: BaseException) -> ProcessorFailure:
    """The failure that reports `e`, even if it is `sys.exit()` or a panic in Rust.

    `label` is None if no single processor is the cause. Only `KeyboardInterrupt` is
    raised again, as it is meant for the whole engine.
    """
    if isinstance(e, KeyboardInterrupt):
        raise e
    cause = str(e) if isinstance(e, LogitsSpecError) else f"{type(e).__name__}: {e}"
    printable = shorten(cause).encode(errors="replace").decode()
    failure = _failure_of(label, printable)
    failure.trace = "".join(traceback.format_exception(e))
    failure.out_of_memory = isinstance(e, MemoryError | torch.cuda.OutOfMemoryError)
    return failure


def _failure_of(label: ProcessorLabel | None, cause: str) -> ProcessorFailure:
    failure = ProcessorFailure(f"{label or 'logits_processors'}: {cause}")
    failure.position = label.position if label else None
    return failure
