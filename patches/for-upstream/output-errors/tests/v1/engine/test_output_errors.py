# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""An exception while one request's output is built fails that request alone."""

import asyncio

import pytest

from vllm import SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.exceptions import GenerationError
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.detokenizer import FastIncrementalDetokenizer
from vllm.v1.engine.logprobs import LogprobsProcessor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 128,
    "kv_cache_memory_bytes": 64 << 20,
}
PROMPT = "The capital of France is"
BAD_ID = 77
GOOD = SamplingParams(temperature=0, max_tokens=4)

pytestmark = pytest.mark.skip_global_cleanup


def break_detokenizer(monkeypatch):
    decode_next = FastIncrementalDetokenizer.decode_next

    def decode_or_raise(self, token_id):
        if token_id == BAD_ID:
            raise RuntimeError("injected")
        return decode_next(self, token_id)

    monkeypatch.setattr(FastIncrementalDetokenizer, "decode_next", decode_or_raise)


def break_logprobs(monkeypatch):
    def update(self, logprobs):
        raise RuntimeError("injected")

    monkeypatch.setattr(LogprobsProcessor, "_update_sample_logprobs", update)


@pytest.mark.asyncio
async def test_the_output_loop_goes_on(monkeypatch):
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(MODEL, **OPTIONS))
    break_detokenizer(monkeypatch)

    async def generate(request_id, params):
        results = [each async for each in engine.generate(PROMPT, params, request_id)]
        return results[-1].outputs[0]

    try:
        failed, served = await asyncio.gather(
            generate("bad", SamplingParams(allowed_token_ids=[BAD_ID])),
            generate("good", GOOD),
            return_exceptions=True,
        )
        assert isinstance(failed, GenerationError)
        assert "Cannot build the output: RuntimeError: injected" in str(failed)
        assert "Paris" in served.text
        assert (await generate("later", GOOD)).text == served.text
        assert not engine.output_processor.has_unfinished_requests()
    finally:
        engine.shutdown()


@pytest.fixture(scope="module")
def llm(vllm_runner):
    with vllm_runner(MODEL, **OPTIONS) as runner:
        yield runner.llm


@pytest.mark.parametrize("inject", [break_detokenizer, break_logprobs])
def test_llm_returns_the_cause_for_each_sequence(llm, monkeypatch, inject):
    inject(monkeypatch)
    bad = SamplingParams(allowed_token_ids=[BAD_ID], logprobs=1, n=2)
    failed, served = llm.generate([PROMPT, PROMPT], [bad, GOOD])

    assert [output.finish_reason for output in failed.outputs] == ["error", "error"]
    assert all("RuntimeError: injected" in o.stop_reason for o in failed.outputs)
    assert "Paris" in served.outputs[0].text
    assert not llm.llm_engine.has_unfinished_requests()
