# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Names the sampling options that left a request's grammar no token."""

from typing import TYPE_CHECKING

from vllm.outputs import RequestError

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams


def explain_rejected_token(params: "SamplingParams | None") -> RequestError | None:
    """Why a grammar rejected a sampled token, if the request's options explain it.

    Admission cannot foresee this conflict.
    """
    if params and (params.allowed_token_ids or params.bad_words or params.logit_bias):
        return RequestError(
            "validation_error",
            "structured_outputs and the request's allowed_token_ids, bad_words or "
            "logit_bias together leave no token to sample. Relax one of them.",
        )
    return None
