# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Adds jumped tokens to a step's output, each as the only token that was allowed."""

import numpy as np

from vllm.compat import change_logprobs
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.outputs import LogprobsLists, SamplingMaskLists


def add_jump(output: EngineCoreOutput, ids: list[int], params: SamplingParams) -> None:
    """Append the ids to the sampled ones, with their logprobs and sampling masks."""
    output.new_token_ids = [*output.new_token_ids, *ids]
    output.num_jumped_tokens = len(ids)
    change_logprobs(output, lambda sampled: extend_logprobs(sampled, ids, params))
    if output.new_sampling_mask is not None:
        output.new_sampling_mask = _extend_masks(output.new_sampling_mask, ids)


def extend_logprobs(
    sampled: LogprobsLists, ids: list[int], params: SamplingParams
) -> LogprobsLists:
    """A row more for each id, with 0 for that id and -inf for all others."""
    assert params.num_logprobs is not None
    width = 1 + params.num_logprobs  # The batch's rows may be wider.
    sampled_ids = sampled.logprob_token_ids[:, :width]
    own = np.array(ids)[:, None]
    rows = np.empty((len(ids), sampled_ids.shape[1]), sampled_ids.dtype)
    if params.logprob_token_ids:
        rows[:, :1], rows[:, 1:] = own, params.logprob_token_ids[: rows.shape[1] - 1]
    else:  # The id leads its top list. All others tie, so the lowest ones fill it.
        lowest = np.arange(rows.shape[1])[:-2]
        rows[:, :2], rows[:, 2:] = own, lowest + (lowest >= own)
    values = np.where(rows == own, 0, -np.inf).astype(sampled.logprobs.dtype)
    ranks = np.ones(len(ids), sampled.sampled_token_ranks.dtype)
    return LogprobsLists(
        np.concatenate([sampled_ids, rows]),
        np.concatenate([sampled.logprobs[:, :width], values]),
        np.concatenate([sampled.sampled_token_ranks, ranks]),
    )


def _extend_masks(sampled: SamplingMaskLists, ids: list[int]) -> SamplingMaskLists:
    """A mask more for each id, which holds that id alone."""
    kept = sampled.token_ids
    starts = [0] if sampled.offsets is None else sampled.offsets[:-1]
    return SamplingMaskLists(
        np.concatenate([kept, np.array(ids, kept.dtype)]),
        np.concatenate([starts, len(kept) + np.arange(len(ids) + 1)]),
    )
