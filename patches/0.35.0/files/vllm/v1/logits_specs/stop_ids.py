# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""How this release's scheduler reads `stop_token_ids`."""

from vllm.sampling_params import SamplingParams


def is_stop_id(params: SamplingParams, token_id: int) -> bool:
    """Whether the scheduler's `check_stop` counts the id among them."""
    return token_id in params.stop_token_ids_set
