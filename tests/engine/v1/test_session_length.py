"""Streaming input whose chunks fit one by one, and not together."""

import asyncio

import pytest

from engines import PROMPT, RELEASE, SMALL, Refusal
from vllm import SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.engine.protocol import StreamingInput
from vllm.v1.engine.async_llm import AsyncLLM

PARAMS = {"max_tokens": 2, "ignore_eos": True}


async def session(llm, waits_for_the_answer):
    """The last output of two chunks, each of which fills most of the context."""
    answered = asyncio.Event()

    async def chunks():
        yield StreamingInput({"prompt_token_ids": [300] * 150})
        if waits_for_the_answer:
            await answered.wait()
        yield StreamingInput({"prompt_token_ids": [400] * 150})

    name = f"session {waits_for_the_answer}"
    async for output in llm.generate(chunks(), SamplingParams(**PARAMS), name):
        if output.outputs and output.outputs[0].finish_reason:
            answered.set()
    return output


def test_it_ends_alone(padded):
    async def work():
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs(padded, **SMALL))
        try:
            for waits in (False, True):
                if RELEASE == "0.34.0":
                    with pytest.raises(Refusal, match="301 tokens.*context of 256"):
                        await session(llm, waits)
                else:  # Upstream drops the chunk.
                    assert (await session(llm, waits)).finished
                outputs = llm.generate(
                    {"prompt_token_ids": PROMPT}, SamplingParams(**PARAMS), f"{waits}"
                )
                assert [output async for output in outputs][-1].finished
        finally:
            llm.shutdown()

    asyncio.run(asyncio.wait_for(work(), 400))
