# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps xgrammar's parser off the event loop of vLLM's server.

A few bytes of schema can keep that parser busy for minutes, or crash it. So the server
and `run-batch` leave a structural tag to the renderer, which awaits a trial: see
`rendering.py`. Any other caller has the tag parsed at once, as on stock.
"""

from contextvars import ContextVar

from fastapi import FastAPI
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

renderer_checks_tags = ContextVar("renderer_checks_tags", default=False)
"""True where requests are built whose tags the renderer will check."""

xgrammar_verdict: ContextVar[bool | None] = ContextVar("xgrammar_verdict", default=None)
"""Whether xgrammar parses the format of the request that this task is rendering."""


def leave_tags_to_the_renderer(app: FastAPI) -> None:
    """Set `renderer_checks_tags` for each request that the app serves."""
    app.user_middleware.append(Middleware(_RendererChecksTags))


class _RendererChecksTags:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        token = renderer_checks_tags.set(True)
        try:
            await self._app(scope, receive, send)
        finally:
            renderer_checks_tags.reset(token)
