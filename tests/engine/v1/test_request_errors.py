"""Faults are injected at the real engine's own stages, for one marked request."""

import asyncio
import contextlib

import pytest

from engines import PROMPT, SMALL, engine, generate, greedy, model_runner, run_together
from scenarios import PADDING, expected
from vllm import SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.exceptions import GenerationError, VLLMValidationError
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.detokenizer import FastIncrementalDetokenizer
from vllm.v1.engine.logprobs import LogprobsProcessor

MARKED = {"seed": 13}
OTHER = [1, 700, 701]


@pytest.fixture(scope="module")
def llm(padded):
    with engine(padded, block_size=32, masked_token_ids=list(PADDING)) as llm:
        yield llm


@contextlib.contextmanager
def failing(owner, method, when, error=RuntimeError):
    original = getattr(owner, method)

    def call(*args, **kwargs):
        if when(*args):
            raise error("injected")
        return original(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, call)
        yield


def is_marked(*args):
    return getattr(args[-1], "sampling_params", args[-1]).seed == MARKED["seed"]


def assert_only_the_marked_one_fails(llm, marked, cause):
    (before,), failed, (after,) = run_together(
        llm, (PROMPT, {}), (PROMPT, marked), (OTHER, {})
    )
    assert list(before.token_ids) == expected() and list(after.token_ids) == expected(
        OTHER
    )
    assert len(failed) == marked.get("n", 1)
    for output in failed:
        assert output.finish_reason == "error"
        assert (
            cause in output.stop_reason
            and "RuntimeError: injected" in output.stop_reason
        )
    assert not llm.llm_engine.has_unfinished_requests()


@pytest.mark.parametrize("stage", ["model_state", "sampler", "prompt_logprobs_worker"])
def test_an_exception_while_a_worker_admits(llm, stage):
    with failing(getattr(model_runner(llm), stage), "add_request", is_marked):
        assert_only_the_marked_one_fails(llm, MARKED, "cannot start this request")


@pytest.mark.parametrize(
    ("owner", "method", "when"),
    [
        (FastIncrementalDetokenizer, "decode_next", lambda _, token_id: token_id == 77),
        (LogprobsProcessor, "_update_sample_logprobs", lambda *_: True),
    ],
)
def test_an_exception_while_the_output_is_built(llm, owner, method, when):
    marked = {"allowed_token_ids": [77], "logprobs": 1, "n": 2, "temperature": 1}
    with failing(owner, method, when):
        assert_only_the_marked_one_fails(llm, marked, "Cannot build the output")


def test_llm_works_after_a_refusal(llm):
    with pytest.raises(VLLMValidationError):
        run_together(llm, (OTHER, {}), (PROMPT, {"logprobs": 1000}))
    assert greedy(llm, count=6) == expected()


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_llm_works_after_an_interrupted_call(llm, error):
    steps = iter(range(100))
    with (
        failing(llm.llm_engine, "step", lambda: next(steps) == 2, error),
        pytest.raises(error),
    ):
        generate(llm, OTHER, max_tokens=20)
    (result,) = llm.generate([PROMPT], SamplingParams(temperature=0, max_tokens=6))
    assert list(result.outputs[0].token_ids) == expected()


def test_llm_works_after_a_failed_step(llm):
    """The same prompt again must not find blocks that were never written."""
    prompt = list(range(400, 470))
    with (
        failing(model_runner(llm).model, "forward", lambda *_: True),
        pytest.raises(RuntimeError, match="injected"),
    ):
        generate(llm, prompt)
    assert greedy(llm, prompt, 6) == expected(prompt)


@pytest.mark.gpu_runner
def test_async_llm_raises_the_cause_for_that_request(padded, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")

    async def run(llm, name, **options):
        params = SamplingParams(temperature=0, max_tokens=6, **options)
        async for result in llm.generate({"prompt_token_ids": PROMPT}, params, name):
            ids = list(result.outputs[0].token_ids)
        return ids

    async def main():
        options = SMALL | {"logits_processors": ["plugin:RefusesSeed13"]}
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs(padded, **options))
        try:
            assert llm.get_tokenizer().eos_token == "</s>"
            with failing(
                FastIncrementalDetokenizer, "decode_next", lambda _, i: i == 77
            ):
                requests = asyncio.gather(
                    run(llm, "undecodable", seed=1.5),
                    run(llm, "unsendable", extra_args={"key": object()}),
                    run(llm, "plain"),
                    run(llm, "output", allowed_token_ids=[77]),
                    run(llm, "worker", **MARKED),
                    return_exceptions=True,
                )
                # Without the patch they hang, and `make prove` waits for that.
                results = await asyncio.wait_for(requests, 120)
            assert not llm.output_processor.has_unfinished_requests()
            return results
        finally:
            llm.shutdown()

    undecodable, unsendable, plain, *failures = asyncio.run(main())
    for refusal, cause in ((undecodable, "seed"), (unsendable, "not serializable")):
        assert isinstance(refusal, VLLMValidationError) and cause in str(refusal)
    assert plain == expected()
    for failure in failures:
        assert isinstance(failure, GenerationError) and "injected" in str(failure)
