# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The field `jumped_positions` of a choice in a response."""

from typing import Annotated

from pydantic import AfterValidator, Field, ValidationInfo


def _beside_tokens(found: list[int] | None, info: ValidationInfo) -> list[int] | None:
    """The positions, or None if the choice shows no tokens for them to refer to."""
    if found and (info.data.get("token_ids") or info.data.get("logprobs")):
        return found
    return None


JumpedPositionsField = Annotated[
    list[int] | None,
    AfterValidator(_beside_tokens),
    Field(
        description="The indices of the choice's generated tokens that jump-forward "
        "appended. Only in a choice that has some, and has token_ids or logprobs.",
        exclude_if=lambda positions: positions is None,
    ),
]
"""Declare it after `token_ids` and `logprobs`, which its validator reads."""
