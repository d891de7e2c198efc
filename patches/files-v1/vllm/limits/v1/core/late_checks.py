# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Checks a request again in the engine core, for front ends that have not."""

import pickle

from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.limits.v1.frontend.prompt_embeds import check_prompt_embeds
from vllm.limits.v1.frontend.request_values import check_nesting, is_shallow_json
from vllm.v1.engine import EngineCoreRequest


def check_in_core(request: EngineCoreRequest, vllm_config: VllmConfig) -> None:
    """Refuse a request whose values would fail the step for the whole batch.

    Free-form values are pickled in the step, for the workers. Not every front end
    checks them.
    """
    if request.prompt_embeds is not None:
        check_prompt_embeds(request.prompt_embeds, vllm_config.model_config)
    if is_shallow_json(request.sampling_params):
        return
    values = getattr(request.sampling_params, "extra_args", None)
    if not (values := values or getattr(request.pooling_params, "extra_kwargs", None)):
        return
    check_nesting(values)
    backend = vllm_config.parallel_config.distributed_executor_backend
    if backend == "mp":
        try:
            pickle.dumps(values)
        except Exception as e:
            raise VLLMValidationError(
                f"A value in the request cannot be sent to the workers: {e}"
            ) from e
