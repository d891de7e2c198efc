# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps xgrammar's parser off the event loop, where request parsing calls it.

A few bytes of schema can keep it busy for minutes, or crash it. So the renderer awaits
a trial instead: see `rendering.py`.
"""

import asyncio
from contextvars import ContextVar

xgrammar_verdict: ContextVar[bool | None] = ContextVar("xgrammar_verdict", default=None)
"""Whether xgrammar parses the format of the request that this task is rendering."""


def is_on_the_loop() -> bool:
    """Whether the caller must leave the parsing to that trial."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
