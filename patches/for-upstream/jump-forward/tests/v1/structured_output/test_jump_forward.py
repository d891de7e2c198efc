# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""With `jump_forward`, text that a constraint forces is appended, not sampled."""

import pytest

from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORCED = " is the number of the order that was sent to the customer on day"
PATTERN = f"[0-9]{FORCED} [0-9]"
SPEC = {"logits_processors": [{"name": "regex", "args": {"pattern": PATTERN}}]}

pytestmark = pytest.mark.skip_global_cleanup


@pytest.fixture(scope="module")
def llm(vllm_runner):
    with vllm_runner(
        MODEL,
        jump_forward=True,
        structured_outputs_config={"backend": "guidance"},
        disable_log_stats=False,
        enforce_eager=True,
        max_model_len=128,
        kv_cache_memory_bytes=64 << 20,
    ) as runner:
        yield runner.llm


def generate(llm, **options):
    """The completion, and how many of its tokens were jumped."""

    def jumped() -> int:
        metrics = {metric.name: metric for metric in llm.get_metrics()}
        return metrics["vllm:jump_forward_tokens"].value

    before = jumped()
    params = SamplingParams(**{"temperature": 0, "max_tokens": 80} | options)
    (result,) = llm.generate("Order: ", params)
    return result.outputs[0], jumped() - before


@pytest.mark.parametrize(
    "constraint",
    [SPEC, {"structured_outputs": StructuredOutputsParams(regex=PATTERN)}],
    ids=["spec", "structured_outputs"],
)
def test_forced_text_is_jumped(llm, constraint):
    output, jumped = generate(llm, **constraint)
    own_tokens = llm.get_tokenizer().encode(FORCED)
    assert list(output.token_ids)[1 : 1 + len(own_tokens)] == own_tokens
    assert output.finish_reason == "stop" and jumped >= len(own_tokens)


def test_the_output_can_end_within_a_jump(llm):
    output, _ = generate(llm, **SPEC, max_tokens=4)
    assert (output.text[1:], output.finish_reason) == (" is the number", "length")
    output, _ = generate(llm, **SPEC, stop=" order")
    assert output.text[1:] == " is the number of the"


@pytest.mark.parametrize("option", [{"min_tokens": 2}, {"logit_bias": {5: -100}}])
def test_a_request_that_needs_each_step_does_not_jump(llm, option):
    output, jumped = generate(llm, **SPEC, **option, max_tokens=4)
    assert len(output.token_ids) == 4 and jumped == 0
