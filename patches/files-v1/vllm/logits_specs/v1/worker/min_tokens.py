# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`min_tokens` beside a constraint: it bans the stop ids unless nothing else is left.

The sampler does so for `structured_outputs`, whose mask comes before it. A constraint's
comes after, and so the ban is applied here instead.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch

from vllm.constraints.masks.bitmask import MAX_SCORE, TokenMask
from vllm.logits_specs.registry import CONSTRAINTS, TOKEN_LISTS
from vllm.logits_specs.runtime.callables import Step
from vllm.logits_specs.runtime.chain import Chain
from vllm.logits_specs.spec import spec_name
from vllm.sampling_params import SamplingParams
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext


class MinTokens:
    """One sequence's ban."""

    def __init__(self, params: SamplingParams, prompt_len: int) -> None:
        self.stop_ids = sorted(params.all_stop_token_ids)
        self.min_len = prompt_len + params.min_tokens
        self._min_tokens = params.min_tokens

    def add_to(self, chain: Chain, entries: Sequence[object]) -> None:
        """Ban after the last constraint or list. Earlier processors see the ban too."""
        names = [spec_name(entry) for entry in entries]
        last = max(i for i, n in enumerate(names) if n in CONSTRAINTS | TOKEN_LISTS)
        for position, (label, step) in enumerate(chain.steps[:last]):
            if not isinstance(step, TokenMask) and names[position] not in CONSTRAINTS:
                chain.steps[position] = label, partial(self._with_a_ban_for, step)
        chain.steps.insert(last + 1, (chain.steps[last][0], self._ban))
        states = chain.random_states.items()
        chain.random_states = {at + (at > last): state for at, state in states}

    def _ban(
        self, prompt: list[int], output: list[int], logits: torch.Tensor
    ) -> torch.Tensor:
        if len(output) < self._min_tokens:
            ids = torch.tensor([self.stop_ids], device=logits.device)
            _ban_unless_last(logits[None], ids, ids.new_ones(1, dtype=torch.bool))
        return logits

    def _with_a_ban_for(
        self, step: Step, prompt: list[int], output: list[int], logits: torch.Tensor
    ) -> object:
        """What the step returns, with the stop ids' scores kept for what follows."""
        if len(output) >= self._min_tokens:
            return step(prompt, output, logits)
        shape, kept = logits.shape, logits[self.stop_ids]
        result = step(prompt, output, self._ban(prompt, output, logits))
        if isinstance(result, torch.Tensor) and result.shape == shape:
            result = result.detach().to(kept, copy=True)
            result[self.stop_ids] = kept
        return result


def apply_by_slot(
    bans: Mapping[int, MinTokens], logits: torch.Tensor, ctx: LogitsContext
) -> None:
    """Apply the bans to all rows of their sequences, without waiting for the device."""
    width = max(len(ban.stop_ids) for ban in bans.values())
    table = np.zeros((ctx.idx_mapping_np.max() + 1, 1 + width), np.int64)
    for slot, ban in bans.items():
        table[slot, 0], table[slot, 1:] = ban.min_len, np.resize(ban.stop_ids, width)
    rows = async_tensor_h2d(table, logits.device)[ctx.expanded_idx_mapping]
    _ban_unless_last(logits, rows[:, 1:], ctx.pos + 1 < rows[:, 0])


def _ban_unless_last(
    logits: torch.Tensor, ids: torch.Tensor, is_early: torch.Tensor
) -> None:
    """In place, for each row with its own `ids`."""
    scores = logits.gather(1, ids)
    banned = scores.masked_fill(is_early[:, None], -torch.inf)
    is_empty = logits.scatter_(1, ids, banned).amax(1, keepdim=True) <= -MAX_SCORE
    logits.scatter_(1, ids, torch.where(is_empty, scores, banned))
