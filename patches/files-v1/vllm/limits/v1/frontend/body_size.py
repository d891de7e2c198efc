# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Refuses a JSON body with too many values, before any route parses it."""

from contextvars import ContextVar
from http import HTTPStatus

from fastapi import FastAPI, HTTPException
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm.limits.json_size import COMMAS_PER_VALUE, JsonSize
from vllm.limits.settings import NESTING, VALUES

_body_size = ContextVar[JsonSize | None]("body_size", default=None)


def limit_body_size(app: FastAPI) -> None:
    """Add the middleware that limits a body's values.

    It goes next to the routes, so that their error handlers answer.
    """
    app.user_middleware.append(Middleware(_BodySizeMiddleware))


def is_body_shallow() -> bool:
    """Whether no field of the body being served nests past the limit.

    False where that is not known, as in another's HTTP app.
    """
    size = _body_size.get()
    return size is not None and 0 < size.depth <= NESTING.value + 1


class _BodySizeMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = JsonSize()

        async def receive_measured() -> Message:
            message = await receive()
            if message["type"] == "http.request":
                size.add(message.get("body", b""))
                if size.num_values > VALUES.value:
                    # Many clients read no answer until they have sent everything.
                    while message.get("more_body"):
                        message = await receive()
                    raise _refusal()
            return message

        token = _body_size.set(size)
        try:
            await self._app(scope, receive_measured, send)
        finally:
            _body_size.reset(token)


def _refusal() -> HTTPException:
    """The 400 for a body with too many values.

    FastAPI hides any other kind of exception that is raised while it reads.
    """
    return HTTPException(
        HTTPStatus.BAD_REQUEST,
        f"The body has too many values: the limit is {VALUES} objects, lists, keys "
        f"and strings, with {COMMAS_PER_VALUE} numbers counting as one. Split it into "
        f"several requests, {VALUES.remedy}.",
    )
