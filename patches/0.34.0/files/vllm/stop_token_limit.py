# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""This release's limit on `stop_token_ids`."""


def max_stop_token_ids() -> int | None:
    """The most that the engine core takes in one request, or None for any number."""
    return None
