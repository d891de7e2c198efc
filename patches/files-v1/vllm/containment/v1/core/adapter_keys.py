# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Puts the digest of an adapter's weights into the cache keys of its requests."""

import dataclasses

from vllm.v1.request import Request

_MARK = "+weights="


def adapter_keys(request: Request) -> list[str]:
    """What a cache key must hold to tell the weights of adapters apart."""
    return [request.lora_digest] if request.lora_digest else []


def key_encoder_outputs(request: Request, digest: str) -> None:
    """Add the weights' digest to the identifiers of the request's images and sounds."""
    # The sequences of a request with `n` above 1 may share the old objects.
    request.mm_features = [
        dataclasses.replace(
            feature, identifier=feature.identifier.split(_MARK)[0] + _MARK + digest
        )
        for feature in request.mm_features
    ]
