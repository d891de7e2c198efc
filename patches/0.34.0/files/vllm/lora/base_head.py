# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps adapters' heads out of the logits of a prompt.

The head knows an adapter only for each row that is sampled. A prompt has other rows.
"""

from collections.abc import Callable
from contextvars import ContextVar

import torch

_ComputeLogits = Callable[[torch.Tensor], torch.Tensor]

is_base_head_only = ContextVar("is_base_head_only", default=False)


def with_base_head(compute_logits: _ComputeLogits) -> _ComputeLogits:
    """The same function, in which no adapter adds to the head."""

    def compute(hidden_states: torch.Tensor) -> torch.Tensor:
        before = is_base_head_only.set(True)
        try:
            return compute_logits(hidden_states)
        finally:
            is_base_head_only.reset(before)

    return compute
