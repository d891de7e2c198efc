# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Checks `masked_token_ids`, and gives a model runner the columns to mask."""

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig


def check_rows(config: "ModelConfig") -> None:
    """Raise `ValueError` if the model has no row for one of the ids."""
    if ids := config.masked_token_ids:
        rows = range(config.get_vocab_size())
        if outside := [token_id for token_id in ids if token_id not in rows]:
            raise ValueError(
                f"masked_token_ids has ids outside the model's {len(rows)} rows: "
                f"{outside[:10]}. Remove them."
            )


def check_speculation(vllm_config: "VllmConfig") -> None:
    """Raise `ValueError` if a draft could be accepted although its id is masked."""
    config = vllm_config.model_config
    method = getattr(vllm_config.speculative_config, "rejection_sample_method", None)
    if method in ("synthetic", "fly") and config and config.masked_token_ids:
        raise ValueError(
            f"masked_token_ids cannot hold with rejection_sample_method={method!r}, "
            "which accepts drafts that the model would not sample. Drop one of them."
        )


def masked_columns(config: "ModelConfig", device: torch.device) -> torch.Tensor | None:
    """`masked_token_ids` as an index into a row of logits; None if there are none."""
    ids = config.masked_token_ids
    return torch.tensor(ids, device=device) if ids else None
