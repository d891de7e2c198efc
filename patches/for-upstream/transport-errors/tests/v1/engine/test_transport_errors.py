# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A request that cannot reach the engine core is answered, and leaves nothing."""

import asyncio

import pytest
import pytest_asyncio

from vllm import SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.exceptions import GenerationError, VLLMValidationError
from vllm.v1.engine.async_llm import AsyncLLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"

pytestmark = [pytest.mark.skip_global_cleanup, pytest.mark.asyncio(loop_scope="module")]


class FaultyWorker:
    def break_preprocessing(self):
        """Make the engine core, which shares this process, raise for a seed of 13."""
        from vllm.v1.engine.core import EngineCore

        preprocess = EngineCore.preprocess_add_request

        def preprocess_or_raise(core, request):
            if request.sampling_params.seed == 13:
                raise RuntimeError("injected")
            return preprocess(core, request)

        EngineCore.preprocess_add_request = preprocess_or_raise


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine():
    args = AsyncEngineArgs(
        MODEL,
        enforce_eager=True,
        max_model_len=128,
        kv_cache_memory_bytes=64 << 20,
        distributed_executor_backend="uni",
        worker_extension_cls=f"{__name__}.FaultyWorker",
    )
    engine = AsyncLLM.from_engine_args(args)
    yield engine
    engine.shutdown()


async def generate(engine, **options):
    async def last_output():
        params = SamplingParams(max_tokens=4, ignore_eos=True, **options)
        results = [each async for each in engine.generate(PROMPT, params, "request")]
        return results[-1].outputs[0]

    return await asyncio.wait_for(last_output(), timeout=120)


async def assert_serves(engine):
    assert not engine.output_processor.has_unfinished_requests()
    assert (await generate(engine)).finish_reason == "length"


@pytest.mark.parametrize("n", [1, 2])
async def test_a_value_that_does_not_encode(engine, n):
    with pytest.raises(VLLMValidationError, match="cannot be sent to the engine"):
        await generate(engine, n=n, extra_args={"key": object()})
    await assert_serves(engine)


async def test_a_failure_in_preprocessing_has_its_cause(engine):
    await engine.collective_rpc("break_preprocessing")
    with pytest.raises(GenerationError, match="RuntimeError: injected"):
        await generate(engine, seed=13)
    await assert_serves(engine)


async def test_a_value_that_does_not_decode(engine):
    with pytest.raises(VLLMValidationError, match="wrong value.*seed"):
        await generate(engine, seed=1.5)
    await assert_serves(engine)
