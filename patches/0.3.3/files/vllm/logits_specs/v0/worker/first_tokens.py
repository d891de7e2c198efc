# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Lets each of a request's sequences draw its first token after its own processors.

The V0 sampler has one row for a prompt, and the engine forks a sequence for each token
drawn from it. Here the forks get rows of their own, as one more group in the batch.
Until the engine has made them, they go by negative ids.
"""

import copy
from typing import TYPE_CHECKING

import torch

from vllm.logits_specs.v0.worker.sampler_stage import rows_with_processors

if TYPE_CHECKING:
    from vllm.model_executor.sampling_metadata import SamplingMetadata
    from vllm.sequence import SamplerOutput


def add_first_rows(logits: torch.Tensor, metadata: "SamplingMetadata") -> torch.Tensor:
    """The logits with the forks' rows at their end. `metadata` gains their groups."""
    if not metadata.num_prompts:
        return logits
    groups, seq_data = metadata.seq_groups, metadata.seq_data
    sampled, generators = metadata.categorized_sample_indices, metadata.generators
    assert groups is not None and seq_data is not None and sampled is not None
    copied: list[int] = []
    for row, group, seq_id, request in list(rows_with_processors(metadata)):
        params = groups[group][1]
        prompt_length = seq_data[seq_id].get_prompt_len()
        if params.best_of == 1 or not request.may_differ(seq_id, prompt_length):
            continue
        start = len(logits) + len(copied)
        rows = range(start, start + params.best_of - 1)
        copied += [row] * len(rows)
        fork_ids = [-each for each in rows]
        seq_data.update(dict.fromkeys(fork_ids, seq_data[seq_id]))
        indices = sampled[params.sampling_type]
        sampled[params.sampling_type] = torch.cat([indices, indices.new_tensor(rows)])
        if params.seed is not None:
            assert generators is not None
            earlier = sum(each.seed is not None for _, each in groups[:group])
            generators.append(generators[earlier])
        draws_one = copy.copy(params)
        draws_one.best_of = 1
        groups[group] = [seq_id], draws_one
        groups.append((fork_ids, params))
    return torch.cat([logits, logits[copied]]) if copied else logits


def join_first_tokens(
    output: "SamplerOutput", metadata: "SamplingMetadata"
) -> "SamplerOutput":
    """The output as if each request had drawn all its first tokens from one row."""
    groups = metadata.seq_groups
    assert groups is not None
    while groups and groups[-1][0][0] < 0:
        request, forks = groups.pop()[1].running_processors, output.pop().samples
        assert request is not None
        group = [params.running_processors for _, params in groups].index(request)
        for fork in forks:
            request.await_fork(fork.parent_seq_id, fork.output_token)
            fork.parent_seq_id = groups[group][0][0]
        # The prompt's own sequence goes on with the last sample.
        output[group].samples[:0] = forks
    return output
