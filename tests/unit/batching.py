"""Runs batched processors on a step that is laid out as a model runner's."""

from typing import NamedTuple

import torch

from vllm.constraints.waiting import run_check
from vllm.logits_specs.admission import Admission
from vllm.logits_specs.runtime.batches import BatchedSteps
from vllm.logits_specs.runtime.layout import Layout
from vllm.logits_specs.runtime.randomness import Seed


class Sequence(NamedTuple):
    specs: list
    prompt: list = [5]
    output: list = []
    drafts: list = []
    seed: int = 0

    def outputs(self):
        """The output before each of its rows."""
        return [self.output + self.drafts[:n] for n in range(len(self.drafts) + 1)]


def admitting(registry):
    """A function that admits a list of specs."""
    admission = Admission(registry, "", crosses_processes=False, allow_pickle=False)
    return lambda specs: run_check(admission.check(specs, set()))


def step_of(registry, admit, sequences, device, spare_rows=0):
    """The steps by place, and the layout. The table has stale ids, and other slots."""
    count = len(sequences)
    longest = max(len(each.prompt + each.output) for each in sequences)
    table, rows, steps = torch.full((count + 1, longest + 1), 70).int(), [], {}
    for place, each in enumerate(sequences):
        slot, ids = count - place, each.prompt + each.output
        table[slot, : len(ids)] = torch.tensor(ids)
        for drafts, last in enumerate([ids[-1], *each.drafts]):
            rows.append((slot, len(ids) + drafts - 1, last, drafts))
        seed = Seed(each.seed, True)
        built = BatchedSteps(registry, admit(each.specs), seed, len(each.prompt))
        steps[place] = built.bans + built.samplers
    has_drafts = len(rows) > count
    return steps, Layout(
        table.to(device),
        *torch.tensor(rows, device=device).T.contiguous(),
        [len(each.drafts) + 1 + spare_rows * has_drafts for each in sequences],
        [len(s.prompt + s.output + s.drafts) + spare_rows for s in sequences],
    )
