# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What the sampler cannot hold is refused before it reaches a worker."""

import pytest

from vllm import SamplingParams
from vllm.entrypoints.serve.utils.api_utils import get_max_tokens
from vllm.exceptions import VLLMValidationError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EOS = 2
IDS = list(range(100, 1200))

pytestmark = pytest.mark.skip_global_cleanup


@pytest.fixture(scope="module")
def llm(vllm_runner):
    with vllm_runner(
        MODEL, enforce_eager=True, max_model_len=128, kv_cache_memory_bytes=64 << 20
    ) as runner:
        yield runner.llm


def generate(llm, **options):
    params = SamplingParams(**{"max_tokens": 2} | options)
    return llm.generate("Hello", params)[0].outputs[0]


@pytest.mark.parametrize(
    "options",
    [
        {"allowed_token_ids": IDS[:1024]},
        {"logit_bias": dict.fromkeys(IDS[:1024], 1.0)},
        {"stop_token_ids": IDS[:127], "min_tokens": 1},
        {"seed": 2**63 - 2, "n": 2},
        {"top_k": 2**40},
        {"max_tokens": 2**31, "allowed_token_ids": [EOS]},
    ],
    ids="-".join,
)
def test_at_a_limit(llm, options):
    assert generate(llm, **options).finish_reason in ("length", "stop")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allowed_token_ids": [EOS], "min_tokens": 1}, "leave no token"),
        ({"allowed_token_ids": [7], "logit_bias": {7: -1e39}}, "leave no token"),
        ({"allowed_token_ids": IDS[:1025]}, "1025 entries; the limit is 1024"),
        ({"logit_bias": dict.fromkeys(IDS[:1025], 1.0)}, "the limit is 1024"),
        ({"stop_token_ids": IDS[:128], "min_tokens": 1}, "the limit is 128"),
        ({"seed": 2**63 - 1, "n": 2}, "seed must be between"),
        ({"repetition_penalty": 1e-50}, "repetition_penalty must be between"),
    ],
)
def test_past_a_limit(llm, options, message):
    with pytest.raises(VLLMValidationError, match=message):
        generate(llm, **options)
    assert generate(llm, ignore_eos=True).finish_reason == "length"


def test_a_prompt_that_fills_the_context():
    with pytest.raises(ValueError, match="fills the model's context"):
        get_max_tokens(128, None, 128, {})
