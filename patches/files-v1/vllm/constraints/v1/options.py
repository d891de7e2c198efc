# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What a request's other sampling options mean for its constraints."""

import numpy as np

from vllm.config import ModelConfig
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.constraints.masks.bitmask import MAX_SCORE, pack_bitmask
from vllm.sampling_params import SamplingParams
from vllm.vocab.v1.config.apply_limit import masked_except


def can_ban(params: SamplingParams) -> bool:
    """Whether one of the request's options bans a token at some step."""
    return bool(params.allowed_token_ids or _bannable_ids(params))


def never_banned(params: SamplingParams, config: ModelConfig) -> int:
    """The ids that the options and the engine always leave, as the bits of a number."""
    size = config.get_vocab_size()
    masked = masked_except(config, params._adapter_token_ids)
    left = np.full(size, not params.allowed_token_ids)
    left[_within(params.allowed_token_ids or [], size)] = True
    left[_within([*_bannable_ids(params), *masked], size)] = False
    return int.from_bytes(pack_bitmask(left), "little")


def _bannable_ids(params: SamplingParams) -> list[int]:
    bias = params.logit_bias or {}
    return [
        *(word[-1] for word in params.bad_words_token_ids or ()),
        *(params.all_stop_token_ids if params.min_tokens else ()),
        *(i for i, value in bias.items() if value <= -MAX_SCORE),
    ]


def _within(ids: list[int], size: int) -> list[int]:
    return [i for i in ids if 0 <= i < size]


def logprobs_allow_jumps(params: SamplingParams, config: ModelConfig) -> bool:
    """Whether all logprobs that it asks for are known without sampling each token."""
    if params.num_logprobs is None:
        return True
    # -1 stands for the whole vocabulary, which is too wide for many tokens at once.
    return params.num_logprobs >= 0 and config.logprobs_mode in PROCESSED_LOGPROBS_MODES
