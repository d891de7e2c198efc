# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Warns of prompt logprobs that lack what an adapter has for the head."""

from vllm.logger import init_logger
from vllm.lora.request import LoRARequest
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.adapter_tokens import AdapterTokens

logger = init_logger(__name__)


def check_prompt_logprobs(
    params: SamplingParams | PoolingParams, adapter: LoRARequest, known: AdapterTokens
) -> None:
    """Warn once for each adapter. A refusal would also hit a chat with `echo`."""
    if not isinstance(params, SamplingParams):
        return
    if params.prompt_logprobs is None and params.prompt_logprob_token_ids is None:
        return
    if known.changes_head(adapter):
        logger.warning_once(
            "The adapter %r changes lm_head, which the logprobs of a prompt leave out. "
            "For exact ones, merge it into the model.",
            adapter.lora_name,
        )
