# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""An exception while a worker admits a request fails that request alone."""

import asyncio

import pytest

from vllm import SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.exceptions import GenerationError
from vllm.v1.engine.async_llm import AsyncLLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 128,
    "kv_cache_memory_bytes": 64 << 20,
    "worker_extension_cls": f"{__name__}.FaultyWorker",
}
PROMPT = "The capital of France is"
BAD_SEED = 13

pytestmark = pytest.mark.skip_global_cleanup


class FaultyWorker:
    def break_stage(self, name):
        """Make this part of the model runner raise for requests with `BAD_SEED`."""
        stage = getattr(self.model_runner, name)

        def add_request(*args):
            if getattr(args[-1], "sampling_params", args[-1]).seed == BAD_SEED:
                raise RuntimeError(f"{name} is broken")
            return type(stage).add_request(stage, *args)

        stage.add_request = add_request

    def mend_stage(self, name):
        del getattr(self.model_runner, name).add_request


def greedy(seed=None):
    return SamplingParams(temperature=0, max_tokens=4, seed=seed)


@pytest.mark.asyncio
async def test_async_llm_raises_the_cause():
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(MODEL, **OPTIONS))

    async def generate(request_id, params):
        results = [each async for each in engine.generate(PROMPT, params, request_id)]
        return results[-1].outputs[0]

    try:
        await engine.collective_rpc("break_stage", args=("sampler",))
        failed, served = await asyncio.gather(
            generate("bad", greedy(BAD_SEED)),
            generate("good", greedy()),
            return_exceptions=True,
        )
        assert isinstance(failed, GenerationError)
        assert "RuntimeError: sampler is broken" in str(failed)
        assert "Paris" in served.text
        assert not engine.errored
        assert not engine.output_processor.has_unfinished_requests()
    finally:
        engine.shutdown()


@pytest.fixture(scope="module")
def llm(vllm_runner):
    with vllm_runner(MODEL, **OPTIONS) as runner:
        yield runner.llm


@pytest.mark.parametrize("stage", ["model_state", "sampler", "prompt_logprobs_worker"])
def test_llm_returns_the_cause(llm, stage):
    alone = llm.generate(PROMPT, greedy())[0].outputs[0]
    llm.collective_rpc("break_stage", args=(stage,))
    results = llm.generate([PROMPT] * 3, [greedy(), greedy(BAD_SEED), greedy()])
    llm.collective_rpc("mend_stage", args=(stage,))

    before, failed, after = (result.outputs[0] for result in results)
    assert failed.finish_reason == "error" and not failed.token_ids
    assert f"RuntimeError: {stage} is broken" in failed.stop_reason
    assert before.token_ids == after.token_ids == alone.token_ids
    assert llm.generate(PROMPT, greedy(BAD_SEED))[0].outputs[0].text == alone.text
