"""Drives `AsyncLLMEngine`."""

import asyncio
import contextlib
import uuid

from engines import SMALL, cleanup_dist_env_and_memory
from vllm import AsyncEngineArgs, AsyncLLMEngine, SamplingParams


@contextlib.contextmanager
def async_engine(model, **options):
    """Gives the engine, and `run`, which takes (prompt, options) for each request
    and returns the completions or the exception of each."""

    async def one(prompt, options):
        params = SamplingParams(**{"max_tokens": 6, "temperature": 0} | options)
        results = llm.generate(None, params, uuid.uuid4().hex, prompt)
        return [result async for result in results][-1].outputs

    async def together(requests):
        async with asyncio.timeout(120):
            running = (one(*request) for request in requests)
            return await asyncio.gather(*running, return_exceptions=True)

    try:
        args = AsyncEngineArgs(model, disable_log_requests=True, **SMALL | options)
        llm = AsyncLLMEngine.from_engine_args(args)
        with asyncio.Runner() as runner:
            yield llm, lambda *requests: runner.run(together(requests))
    finally:
        cleanup_dist_env_and_memory()
