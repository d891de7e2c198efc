# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`vocab_limit` keeps the sampler from the ids of padding rows."""

import pytest

from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.exceptions import VLLMValidationError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 49152
PADDING = list(range(TOKENS, TOKENS + 128))


def with_rows(rows: int) -> dict:
    """The options for a model that has that many rows, and random weights."""
    overrides = {"vocab_size": rows, "num_hidden_layers": 1}
    return {"hf_overrides": overrides, "load_format": "dummy", "max_model_len": 128}


@pytest.mark.parametrize(
    ("rows", "options", "masked"),
    [
        (TOKENS, {}, []),
        (TOKENS + 128, {}, PADDING),
        (TOKENS + 128, {"skip_tokenizer_init": True}, PADDING),
        (TOKENS + 128, {"masked_token_ids": [7]}, [7, *PADDING]),
        (TOKENS + 128, {"vocab_limit": "off"}, []),
        # Too many and too odd for padding: they may be timestamps or audio codes.
        (TOKENS + 1501, {}, []),
    ],
)
def test_masked_ids(rows, options, masked):
    config = EngineArgs(MODEL, **with_rows(rows), **options).create_engine_config()
    assert (config.model_config.masked_token_ids or []) == masked


def test_padding_is_never_sampled(vllm_runner):
    with vllm_runner(
        MODEL,
        **with_rows(TOKENS + 128),
        enforce_eager=True,
        kv_cache_memory_bytes=64 << 20,
    ) as runner:
        params = SamplingParams(max_tokens=8, seed=0, allowed_token_ids=[77, *PADDING])
        (result,) = runner.llm.generate("Hello", params)
        assert list(result.outputs[0].token_ids) == [77] * 8

        for options in ({"allowed_token_ids": PADDING}, {"logit_bias": {TOKENS: 5}}):
            with pytest.raises(VLLMValidationError, match="vocab_limit"):
                runner.llm.generate("Hello", SamplingParams(**options))
