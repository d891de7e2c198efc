# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The facts in which this release differs from the others of its engine."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm import envs

if TYPE_CHECKING:
    from vllm.config.lora import LoRAConfig
    from vllm.renderers.online_renderer import OnlineRenderer
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine import EngineCoreOutput
    from vllm.v1.outputs import LogprobsLists
    from vllm.v1.request import Request
    from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

PADS_EMBEDDING_FACTOR = False
"""Whether stock serves LoRA on an embedding that had fewer rows than the model's."""


def adapts_head_by_default(config: "LoRAConfig") -> bool:
    """Whether an adapter's weights for `lm_head` apply, without `target_modules`."""
    return config.enable_embedding_modules


def enable_embedding_modules(config: "LoRAConfig") -> None:
    """Have adapters' weights for the embedding and the head apply by default."""
    config.enable_embedding_modules = True


def end_of_turn_id(tokenizer: object) -> int | None:
    """The id that the engine takes for EOS in place of the tokenizer's, if any."""
    return None


def max_stop_token_ids() -> int | None:
    """The most stop ids that the core takes in one request; None for no limit."""
    return envs.VLLM_MAX_STOP_TOKEN_IDS


def is_stop_id(params: "SamplingParams", token_id: int) -> bool:
    """Whether the scheduler's `check_stop` counts the id among `stop_token_ids`."""
    return token_id in params.stop_token_ids_set


def clear_placeholders(request: "Request") -> None:
    """Have the async scheduler expect no output from the request's steps in flight."""
    request.num_output_placeholders = 0
    request.num_output_placeholder_steps = 0


def change_logprobs(
    output: "EngineCoreOutput", change: Callable[["LogprobsLists"], "LogprobsLists"]
) -> None:
    """Replace the logprobs of the output's tokens, if it has any."""
    if output.new_logprobs is not None:
        output.new_logprobs = change(output.new_logprobs)


def bitmask_applier(worker: "StructuredOutputsWorker") -> Callable[..., None]:
    """Its `apply_grammar_bitmask`, in a form that a step may call several times."""
    return worker.apply_grammar_bitmask


def operators_template(online: "OnlineRenderer") -> str | None:
    """The chat template that the server was started with, if any."""
    return online.chat_template
