# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What this release's async scheduler counts for a request's steps in flight."""

from vllm.v1.request import Request


def clear_placeholders(request: Request) -> None:
    """Expect no output from those steps."""
    request.num_output_placeholders = 0
