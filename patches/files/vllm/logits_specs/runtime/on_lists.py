# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs all of sequences' processors where their tokens are lists on the host.

That is so in the V0 engine and in `ProcessorTester`.
"""

from collections.abc import Sequence

import torch

from ..registry import Registry
from .batches import BatchedSteps, run_batched_now
from .chain import Chain, Job, ProcessorFailure, run_chains
from .layout import Layout
from .randomness import Seed


class WholeChain(Chain):
    """A chain that has its sequence's batched processors too."""

    def __init__(
        self,
        registry: Registry,
        processors: Sequence[object],
        seed: Seed,
        prompt_length: int,
    ) -> None:
        super().__init__(registry, processors, seed=seed)
        self.batched = BatchedSteps(registry, processors, seed, prompt_length)
        self.only_masks &= not self.batched.samplers


def run_whole_chains(
    jobs: Sequence[Job], logits: torch.Tensor
) -> dict[int, ProcessorFailure]:
    """As `run_chains`, with the batched processors before and after those."""
    batched = {j.row: j.chain.batched for j in jobs if isinstance(j.chain, WholeChain)}
    if not any(steps.bans or steps.samplers for steps in batched.values()):
        return run_chains(jobs, logits)
    tokens = {job.row: job.prompt + job.output for job in jobs}
    sequences = [tokens.get(row, []) for row in range(len(logits))]
    layout = Layout.of_lists(sequences, logits.device)
    failures = run_batched_now({r: s.bans for r, s in batched.items()}, logits, layout)
    failures |= run_chains([job for job in jobs if job.row not in failures], logits)
    samplers = {r: s.samplers for r, s in batched.items() if r not in failures}
    return failures | run_batched_now(samplers, logits, layout)
