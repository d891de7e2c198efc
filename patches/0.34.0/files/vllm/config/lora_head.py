# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Whether this release applies an adapter's weights for `lm_head`."""

from vllm.config.lora import LoRAConfig


def adapts_head_by_default(config: LoRAConfig) -> bool:
    """The answer for an engine that lists no `target_modules`."""
    return True
