# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Refuses `prompt_embeds` that the model would turn into nonsense, or into NaN."""

from typing import TYPE_CHECKING

import torch

from vllm.exceptions import VLLMValidationError

if TYPE_CHECKING:
    from vllm.config import ModelConfig


def check_prompt_embeds(embeds: torch.Tensor, config: "ModelConfig") -> None:
    """Raise `VLLMValidationError` unless `embeds` is finite and the model's width."""
    width = embeds.shape[1] if embeds.dim() == 2 else None
    if width != config.get_hidden_size() and width != config.get_inputs_embeds_size():
        raise VLLMValidationError(
            "prompt_embeds must have the shape (tokens, "
            f"{config.get_inputs_embeds_size()}), got {tuple(embeds.shape)}.",
            parameter="prompt_embeds",
        )
    if not len(embeds):
        return  # Refused later, as an empty prompt.
    low, high = embeds.to(config.dtype).aminmax()
    if not (low.isfinite() and high.isfinite()):
        raise VLLMValidationError(
            f"prompt_embeds must be finite as {config.dtype}, but has values from "
            f"{low:g} to {high:g}.",
            parameter="prompt_embeds",
        )
