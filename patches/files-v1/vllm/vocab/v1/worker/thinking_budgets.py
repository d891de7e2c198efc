# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Counts a thinking budget between the markers that its request's tokenizer has."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from vllm.config import ReasoningConfig
from vllm.sampling_params import SamplingParams
from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.vocab.v1.config.tokenizer_recipe import ReasoningIds


class ThinkingBudgets:
    """Stands for a runner's state of budgets, and has one for each set of markers."""

    def __init__(
        self,
        state_class: Callable[[Any, Any], Any],
        req_states: object,
        config: ReasoningConfig | None,
    ) -> None:
        self._new_state = partial(state_class, req_states)
        self._states: dict[ReasoningIds | None, Any] = {None: self._new_state(config)}
        self._without_budget = SamplingParams()

    @property
    def enabled(self) -> bool:
        """Whether any set of markers is complete. A model's own sampler may ask."""
        return any(state.enabled for state in self._states.values())

    @property
    def use_thinking_budget(self) -> np.ndarray:
        """For each slot, whether its request has a budget. Only if `enabled`."""
        flags = [s.use_thinking_budget for s in self._states.values() if s.enabled]
        return np.asarray(np.logical_or.reduce(flags))

    def add_request(self, slot: int, params: SamplingParams) -> bool:
        """Whether the request has a budget."""
        ids = None
        if params.thinking_token_budget is not None and params._adapter_tokenizer:
            ids = params._adapter_tokenizer.reasoning_ids
        if ids not in self._states:
            with gpu_sync_allowed():  # Once, to copy the ids.
                self._states[ids] = self._new_state(ids)
        for others, state in self._states.items():
            if others != ids:  # The slot's last request may have been theirs.
                state.add_request(slot, self._without_budget)
        return bool(self._states[ids].add_request(slot, params))

    def apply_staged_writes(self) -> None:
        for state in self._states.values():
            state.apply_staged_writes()

    def apply(self, logits: torch.Tensor, ctx: object) -> None:
        for state in self._states.values():
            state.apply(logits, ctx)
