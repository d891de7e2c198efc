# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Warns a trainer that is about to get logprobs which it cannot reproduce.

It is no refusal, as a trainer that never reads them sends the same request.
"""

import warnings

from vllm.config import ModelConfig
from vllm.sampling_params import SamplingParams


def warn_of_missing_masks(params: SamplingParams, config: ModelConfig) -> None:
    """Warn if this is a rollout with processors, on an engine without sampling masks.

    A rollout asks for processed logprobs, and only for those of its own tokens.
    """
    if not params.logits_processors:
        return
    is_rollout = config.logprobs_mode == "processed_logprobs" and params.logprobs == 0
    if is_rollout and not config.return_sampling_mask:
        # Not the logger: TRL hides all that vLLM logs below ERROR.
        warnings.warn(
            "These logprobs are taken after the request's logits_processors. A trainer "
            "that compares them with its model's own gets a wrong importance ratio: "
            "under a constraint it is near 0, and TRAINING LEARNS NOTHING. Start vLLM "
            "with return_sampling_mask, and normalize over each token's mask. In TRL, "
            "set top_k=512, and start a server with --return-sampling-mask "
            "--enable-scale-out. If a processor changes scores instead of banning "
            "tokens, set vllm_importance_sampling_correction=False. If your trainer "
            "has that setting, or applies the processors itself, all is well.",
            RuntimeWarning,
            stacklevel=1,
        )
