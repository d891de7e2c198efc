# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs each sequence's processors in order, and keeps them within the rules."""

import math
import pickle
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .admission import label
from .bitmask import HUGE, TokenMask, apply_masks
from .calling import Step, adapt
from .live import LiveProcessor
from .registry import Registry
from .spec import LogitsSpec, LogitsSpecError, shorten


class ProcessorFailure(Exception):
    """Names the processor and the cause. Its request cannot go on."""

    trace = ""
    """As text, since a traceback would keep the whole batch alive."""


class Chain:
    """One sequence's processors."""

    def __init__(self, registry: Registry, processors: Sequence[Any]) -> None:
        self.steps: list[tuple[str, Step | TokenMask]] = []
        for position, entry in enumerate(processors):
            who = label(position, None)
            try:
                if callable(entry):  # From a request that bypassed admission.
                    entry = LiveProcessor(entry, crosses_processes=False)
                if not isinstance(entry, LiveProcessor):
                    # Sequences of one request share the spec; factories may keep args.
                    entry = pickle.loads(pickle.dumps(LogitsSpec.from_value(entry)))
                who = label(position, entry.name)
                self.steps.append((who, _new_step(registry, entry)))
            except BaseException as e:
                raise _blame(who, e) from None
        self.only_masks = all(isinstance(step, TokenMask) for _, step in self.steps)


def _new_step(registry: Registry, entry: Any) -> Step | TokenMask:
    if isinstance(entry, LiveProcessor):
        return entry.new_step()
    processor = registry.build(entry)
    return processor if isinstance(processor, TokenMask) else adapt(processor)


class Job(NamedTuple):
    row: int
    chain: Chain
    prompt: list[int]
    output: list[int]


def run(jobs: Sequence[Job], logits: torch.Tensor) -> dict[int, ProcessorFailure]:
    """Change the jobs' rows in place. Returns the failures by row, whose scores are 0.

    All first processors run, then all second ones, so that masks apply together. The
    highest scores, which show a failure, come from the device in one transfer.
    """
    failures: dict[int, ProcessorFailure] = {}
    peaks: list[torch.Tensor] = []
    sources: list[tuple[int, str]] = []
    position = 0
    while jobs := [
        job
        for job in jobs
        if position < len(job.chain.steps) and job.row not in failures
    ]:
        masks: dict[tuple[int, str], bytes] = {}
        for job in jobs:
            who, step = job.chain.steps[position]
            try:
                if isinstance(step, TokenMask):
                    masks[job.row, who] = step.fitted(job.output, logits.shape[1])
                else:
                    peaks.append(_call(step, job, logits[job.row]))
                    sources.append((job.row, who))
            except BaseException as e:
                failures[job.row] = _blame(who, e)
        if masks:
            rows = [row for row, _ in masks]
            peaks.append(apply_masks(logits, rows, list(masks.values())))
            sources += masks
        position += 1

    values = torch.cat(peaks).tolist() if peaks else []
    # Backwards, so that the first processor that went wrong gets the blame.
    for (row, who), peak in reversed(list(zip(sources, values, strict=True))):
        if math.isnan(peak):
            failures[row] = ProcessorFailure(f"{who}: returned NaN")
        elif peak <= -HUGE:
            failures[row] = ProcessorFailure(
                f"{who}: left no token to sample. Tokens that earlier processors, "
                "vocab_limit or other options (such as min_tokens) mask stay masked"
            )
    for row in failures:
        logits[row] = 0  # The sampler needs a sound row; its token is dropped.
    return failures


def _call(step: Step, job: Job, logits: torch.Tensor) -> torch.Tensor:
    masked = logits.isneginf()
    # On a copy: a processor may keep or reshape what it is given.
    result = step(job.prompt, job.output, logits.clone())
    if not isinstance(result, torch.Tensor):
        raise LogitsSpecError(f"returned {type(result)} instead of a tensor")
    if result.shape != logits.shape:
        raise LogitsSpecError(
            f"returned shape {tuple(result.shape)} instead of {tuple(logits.shape)}"
        )
    logits.copy_(result.detach()).masked_fill_(masked, -math.inf).clamp_(max=HUGE)
    return logits.amax(0, keepdim=True)


def _blame(who: str, e: BaseException) -> ProcessorFailure:
    """Also for sys.exit(), and the panics of Rust libraries."""
    if isinstance(e, KeyboardInterrupt):
        raise e
    cause = str(e) if isinstance(e, LogitsSpecError) else f"{type(e).__name__}: {e}"
    printable = shorten(cause).encode(errors="replace").decode()
    failure = ProcessorFailure(f"{who}: {printable}")
    failure.trace = "".join(traceback.format_exception(e))
    return failure
