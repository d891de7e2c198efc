# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Adds jumped tokens to the logprobs that a step packs for all of its outputs."""

from itertools import accumulate

import numpy as np

from vllm.constraints.v1.core.jump_outputs import extend_logprobs
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import LogprobsLists


def add_jumped_logprobs(
    step: EngineCoreOutputs, params: dict[str, SamplingParams]
) -> None:
    """Give each output that has jumped a row for each of those tokens.

    `params` has the requests that ask for logprobs, by their ids.
    """
    jumps = {
        index: output
        for index, output in enumerate(step.outputs)
        if output.num_jumped_tokens and output.request_id in params
    }
    if not jumps:
        return
    assert step.packed_logprobs is not None
    parts = list(map(step.packed_logprobs.slice_request, range(len(step.outputs))))
    for index, output in jumps.items():
        ids = output.new_token_ids[-output.num_jumped_tokens :]
        parts[index] = extend_logprobs(parts[index], ids, params[output.request_id])
    width = step.packed_logprobs.logprobs.shape[1]
    step.packed_logprobs = LogprobsLists(
        _stacked([part.logprob_token_ids for part in parts], width),
        _stacked([part.logprobs for part in parts], width),
        np.concatenate([part.sampled_token_ranks for part in parts]),
        [0, *accumulate(len(part.logprobs) for part in parts[:-1])],
    )


def _stacked(parts: list[np.ndarray], width: int) -> np.ndarray:
    """All rows in one array. Zeros fill the columns that a request does not read."""
    stacked = np.zeros((sum(map(len, parts)), width), parts[0].dtype)
    start = 0
    for part in parts:
        stacked[start : start + len(part), : part.shape[1]] = part
        start += len(part)
    return stacked
