# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`GET /v1/logits_processors`."""

from typing import Any

from fastapi import APIRouter, Request

from vllm.logits_specs.catalog import catalog

router = APIRouter()


@router.get("/v1/logits_processors")
async def list_logits_processors(raw_request: Request) -> dict[str, Any]:
    """The names that a request's `logits_processors` may use, with their arguments."""
    input_processor = raw_request.app.state.engine_client.input_processor
    return catalog(input_processor.logits_specs.registry)
