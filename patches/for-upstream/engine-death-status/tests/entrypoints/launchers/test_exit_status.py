# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The server's exit status tells an engine's death from a requested shutdown."""

import asyncio
import signal
from types import SimpleNamespace

import pytest
from fastapi import FastAPI

from vllm.entrypoints.launchers.launcher import serve_http

pytestmark = pytest.mark.skip_global_cleanup


def serve_until(stop) -> None:
    """Run a server without routes, and call `stop` with its engine once it is up."""
    engine = SimpleNamespace(
        errored=False,
        is_running=True,
        should_keep_api_server_alive=False,
        vllm_config=SimpleNamespace(shutdown_timeout=0),
        shutdown=lambda timeout: die(engine),
    )
    app = FastAPI()
    app.state.engine_client = engine

    async def run():
        serving = asyncio.create_task(serve_http(app, None, host="127.0.0.1", port=0))
        await asyncio.sleep(0)
        while not (app.state.server.started or serving.done()):
            await asyncio.sleep(0.01)
        stop(engine)
        shutdown = await asyncio.wait_for(serving, 60)
        await shutdown

    asyncio.run(run())


def die(engine) -> None:
    engine.errored, engine.is_running = True, False


def test_the_engine_dies():
    with pytest.raises(SystemExit, match="The engine died"):
        serve_until(die)


def test_a_signal_is_no_failure():
    """The engine also counts as errored once it has been shut down."""
    engines = []

    def terminate(engine):
        engines.append(engine)
        signal.raise_signal(signal.SIGTERM)

    serve_until(terminate)
    assert engines[0].errored
