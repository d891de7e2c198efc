# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Warns of prompt logprobs that lack what an adapter has for the head."""

import os
from functools import lru_cache

from vllm.config.lora import LoRAConfig
from vllm.logger import init_logger
from vllm.lora.request import LoRARequest
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.adapter_tokens import find_folder
from vllm.vocab.adapter_shapes import read_adapter_shapes

logger = init_logger(__name__)

_find_on_the_hub = lru_cache(find_folder)


def check_prompt_logprobs(
    params: SamplingParams | PoolingParams,
    adapter: LoRARequest,
    config: LoRAConfig | None,
) -> None:
    """Warn once for each adapter. A refusal would also hit a chat with `echo`."""
    if config is None or not isinstance(params, SamplingParams):
        return
    if params.prompt_logprobs is None and params.prompt_logprob_token_ids is None:
        return
    if not any("lm_head" in name for name in config.target_modules or ["lm_head"]):
        return
    path = adapter.lora_path
    folder = path if os.path.isdir(path) else _find_on_the_hub(path)
    if folder and any("lm_head.lora_" in name for name in read_adapter_shapes(folder)):
        logger.warning_once(
            "The adapter %r changes lm_head, which the logprobs of a prompt leave out. "
            "For exact ones, merge it into the model.",
            adapter.lora_name,
        )
