# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A call of `LLM` that raises leaves none of its requests in the engine."""

from itertools import count

import pytest

from vllm import SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG = SamplingParams(max_tokens=50, ignore_eos=True)
SHORT = SamplingParams(temperature=0, max_tokens=4)
CALLS = {
    "generate": lambda llm: llm.generate(["One", "Two"], LONG),
    "chat": lambda llm: llm.chat([{"role": "user", "content": "Hi"}], LONG),
}

pytestmark = pytest.mark.skip_global_cleanup


@pytest.fixture(scope="module")
def llm(vllm_runner):
    with pytest.MonkeyPatch.context() as patch:
        # Only in the caller's process can a step be cut short.
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        with vllm_runner(
            MODEL,
            dtype="float32",
            enforce_eager=True,
            enable_prefix_caching=True,
            max_model_len=256,
            kv_cache_memory_bytes=64 << 20,
        ) as runner:
            yield runner.llm


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
@pytest.mark.parametrize("call", CALLS)
def test_the_next_call_gets_only_its_own_outputs(llm, call, error):
    step, steps = llm.llm_engine.step, count()

    def step_or_raise():
        if next(steps) == 2:
            raise error
        return step()

    with pytest.MonkeyPatch.context() as patch, pytest.raises(error):
        patch.setattr(llm.llm_engine, "step", step_or_raise)
        CALLS[call](llm)

    assert not llm.llm_engine.has_unfinished_requests()
    (result,) = llm.generate("The capital of France is", SHORT)
    assert "Paris" in result.outputs[0].text


def test_blocks_of_a_step_that_was_cut_short_are_not_reused(llm):
    prompt = "The capital of France is Paris. " * 20 + "The capital of France is"

    def forward(*args, **kwargs):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        llm.apply_model(lambda model: patch.setattr(model, "forward", forward))
        llm.generate(prompt, SHORT)

    (result,) = llm.generate(prompt, SHORT)
    assert result.num_cached_tokens == 0 and "Paris" in result.outputs[0].text
