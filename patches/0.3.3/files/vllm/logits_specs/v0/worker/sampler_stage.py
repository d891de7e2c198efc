# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs a request's logits processors in the V0 engine.

The engine and the only worker that samples share a process, so a request's
processors live on its own copy of the sampling parameters, and end with it.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, cast

import torch

from vllm.logits_specs import Registry, Vocabulary
from vllm.logits_specs.metrics import count_failure
from vllm.logits_specs.runtime.callables import (
    Processor,
    Step,
    as_step,
    as_step_on_lists,
    has_batch_base,
    in_a_row,
)
from vllm.logits_specs.runtime.chain import Chain, Job, ProcessorFailure
from vllm.logits_specs.runtime.live import LiveProcessor
from vllm.logits_specs.runtime.on_lists import WholeChain, run_whole_chains
from vllm.logits_specs.runtime.randomness import Seed

if TYPE_CHECKING:
    from vllm.model_executor.sampling_metadata import SamplingMetadata


class SharedProcessor(LiveProcessor):
    """A callable as stock takes it: one object for all sequences, which gets a list of
    ids however it is annotated. Only the libraries' own code gets tensors."""

    def __init__(self, processor: Processor) -> None:
        super().__init__(processor, crosses_processes=False)
        self._shared = processor

    def new_step(self) -> Step:
        processor = self._shared
        author = getattr(type(processor).__call__, "__module__", "").split(".")[0]
        if has_batch_base(processor) and author in ("transformers", "outlines"):
            return as_step(processor)
        return as_step_on_lists(processor)


class _InARow(LiveProcessor):
    """A list of only callables counts as one, so one may undo another, as on stock."""

    def __init__(self, processors: Sequence[LiveProcessor]) -> None:
        self.name = ", ".join(processor.name for processor in processors)
        self._processors = processors

    def new_step(self) -> Step:
        return in_a_row([processor.new_step() for processor in self._processors])


class RequestProcessors:
    """A chain for each of one request's sequences."""

    def __init__(
        self, registry: Registry, processors: Sequence[object], seed: Seed
    ) -> None:
        self._seeds = (seed._replace(value=n) for n in itertools.count(seed.value))
        self._listed = processors
        self._has_state = any(isinstance(entry, dict) for entry in processors)
        if len(processors) > 1 and not self._has_state:
            processors = [_InARow(cast(Sequence[LiveProcessor], processors))]
        self._new_chain = partial(WholeChain, registry, processors)
        self._chains: dict[int, Chain] = {}
        self._forks: defaultdict[int, list[Chain]] = defaultdict(list)
        self.error: str | None = None

    def fail(self, failure: ProcessorFailure) -> None:
        """Leave the cause for the engine, which ends the request after this step."""
        self.error = str(failure)
        count_failure(self._listed, failure.position)

    def may_differ(self, seq_id: int, prompt_length: int) -> bool:
        """Whether each sequence's chain may make something else of the same logits.

        A list of only callables is called once for the prompt, as on stock.
        """
        try:
            return (
                self._has_state and not self.chain(seq_id, prompt_length, []).only_masks
            )
        except ProcessorFailure as e:
            self.fail(e)
            return False

    def await_fork(self, stand_in_id: int, first_token: int) -> None:
        """Keep this chain for the new sequence that begins with its token."""
        if chain := self._chains.pop(stand_in_id, None):
            self._forks[first_token].append(chain)

    def chain(self, seq_id: int, prompt_length: int, output: list[int]) -> Chain:
        """The sequence's chain, made at its first step. Raises `ProcessorFailure`."""
        if seq_id not in self._chains:
            waiting = self._forks.get(output[0]) if output else None
            self._chains[seq_id] = (
                waiting.pop()
                if waiting
                else self._new_chain(next(self._seeds), prompt_length)
            )
        return self._chains[seq_id]


def apply_logits_processors(
    logits: torch.Tensor, metadata: "SamplingMetadata"
) -> torch.Tensor:
    """`logits`, changed in place. A failure is left as the request's `error`."""
    wanted = list(rows_with_processors(metadata))
    if not wanted:
        return logits
    assert metadata.seq_data is not None
    indices = [index for index, *_ in wanted]
    in_place = logits.dtype == torch.float32
    block = logits if in_place else logits[indices].float()
    jobs, requests = [], {}
    for place, (index, _, seq_id, request) in enumerate(wanted):
        row, data = index if in_place else place, metadata.seq_data[seq_id]
        requests[row] = request
        try:
            if not request.error:
                prompt, output = data.prompt_token_ids, data.output_token_ids
                chain = request.chain(seq_id, len(prompt), output)
                jobs.append(Job(row, chain, prompt, output))
        except ProcessorFailure as e:
            request.fail(e)

    for row, failure in run_whole_chains(jobs, block).items():
        requests[row].fail(failure)
    # A forced token's score would overflow half precision, and absorb penalties.
    if rescored := [job.row for job in jobs if not job.chain.only_masks]:
        peaks = block[rescored].amax(1, keepdim=True)
        block[rescored] -= peaks * (peaks.abs() > 500)
    if not in_place:
        logits[indices] = block.to(logits.dtype)
    return logits


def rows_with_processors(
    metadata: "SamplingMetadata",
) -> Iterator[tuple[int, int, int, RequestProcessors]]:
    """Each such row's index, its group's, its sequence's id, and its processors."""
    # Only the rank that samples gets here, and it has all the metadata.
    assert metadata.seq_groups is not None
    index = 0
    for group, (seq_ids, params) in enumerate(metadata.seq_groups):
        if group < metadata.num_prompts and params.prompt_logprobs is not None:
            assert metadata.prompt_lens is not None
            index += metadata.prompt_lens[group] - 1
        if params.logits_processors:
            if params.running_processors is None:  # A sampler without an engine.
                live = [SharedProcessor(p) for p in params.logits_processors]
                registry = Registry(Vocabulary(0, lambda: None))
                params.running_processors = RequestProcessors(registry, live, Seed())
            for offset, seq_id in enumerate(seq_ids):
                yield index + offset, group, seq_id, params.running_processors
        index += len(seq_ids)
