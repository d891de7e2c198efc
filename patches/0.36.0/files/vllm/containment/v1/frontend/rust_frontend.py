# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Says what the Rust front end lacks, as it runs none of the Python one's hooks."""

from vllm import envs
from vllm.logger import init_logger

logger = init_logger(__name__)

WHY_NOT_BY_AUTO = "patched-frontend: set VLLM_USE_RUST_FRONTEND=1 to choose Rust"


def warn_if_rust_serves() -> None:
    """Log what requests will lose, if the Rust front end has been chosen."""
    if envs.VLLM_USE_RUST_FRONTEND:
        logger.warning(
            "The Rust front end bypasses the patches of the Python one. Its requests "
            "get no exact backend for response_format and tool calls, no "
            "logits_processors, sampler fields or guided_* fields, no adapter's own "
            "tokenizer, and no limits on what a request may cost. To keep those, set "
            "VLLM_USE_RUST_FRONTEND=0."
        )
