# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The `guided_*` fields that `structured_outputs` has replaced."""

from typing import Any

from vllm.exceptions import VLLMValidationError


def refuse_guided_fields(body: dict[str, Any]) -> None:
    """Refuse a request whose only constraint is one that would be ignored.

    Clients that talk to old and new servers send both forms, and are served.
    """
    response_format = body.get("response_format") or {"type": "text"}
    if body.get("structured_outputs") or response_format != {"type": "text"}:
        return
    for kind in ("json", "regex", "choice", "grammar"):
        if body.get(old := f"guided_{kind}") is not None:
            raise VLLMValidationError(
                f'{old} has been removed. Send "structured_outputs": '
                f'{{"{kind}": ...}} instead.',
                parameter=old,
            )
