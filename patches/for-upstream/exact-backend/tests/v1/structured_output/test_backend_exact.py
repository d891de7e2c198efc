# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The masks of the exact backend, without an engine."""

import json

import pytest

from vllm.config import ModelConfig, VllmConfig
from vllm.constraints.v1.core.exact_backend import ExactBackend
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.structured_output.backend_types import StructuredOutputOptions

pytestmark = pytest.mark.skip_global_cleanup


@pytest.fixture(scope="module")
def backend():
    model = ModelConfig("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = cached_tokenizer_from_config(model)
    config = VllmConfig(model_config=model)
    return ExactBackend(config, tokenizer, model.get_vocab_size())


@pytest.mark.parametrize(
    "schema, valid, invalid",
    [
        ('{"type": "string", "not": {"const": "a"}}', '"b"', '"a"'),
        ('{"type": "string", "format": "date"}', '"2024-02-29"', '"2024-02-30"'),
        ('{"type": "object"}', '{\n  "a": 1,\n  "b": 2\n}', '{"a": 1, "a": 2}'),
    ],
)
@pytest.mark.parametrize("is_in_a_tag", [False, True])
def test_only_valid_answers_can_end(backend, schema, valid, invalid, is_in_a_tag):
    def can_end(text):
        kind, source = StructuredOutputOptions.JSON, schema
        if is_in_a_tag:
            tag = {"begin": "<a>", "schema": json.loads(schema), "end": "</a>"}
            source = json.dumps({"triggers": ["<a>"], "structures": [tag]})
            kind, text = StructuredOutputOptions.STRUCTURAL_TAG, f"So <a>{text}</a>."
        tokenizer = backend.tokenizer
        ids = tokenizer.encode(text, add_special_tokens=False)
        grammar = backend.compile_grammar(kind, source)
        return grammar.accept_tokens("", [*ids, tokenizer.eos_token_id])

    assert can_end(valid)
    assert not can_end(invalid)
