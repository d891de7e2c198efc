# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The outputs that a request with tools allows, without an engine."""

import json

import pytest

from vllm.config import ModelConfig, VllmConfig
from vllm.constraints.v1.core.exact_backend import ExactBackend
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.parser_manager import ParserManager
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.tool_parsers.utils import find_tool_properties
from vllm.v1.structured_output.backend_types import StructuredOutputOptions

pytestmark = pytest.mark.skip_global_cleanup

SCHEMA = {
    "type": "object",
    "properties": {"level": {"$ref": "#/$defs/Level"}},
    "required": ["level"],
    "$defs": {"Level": {"type": "integer", "maximum": 3}},
}


@pytest.fixture(scope="module")
def backend():
    model = ModelConfig("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = cached_tokenizer_from_config(model)
    config = VllmConfig(model_config=model)
    return ExactBackend(config, tokenizer, model.get_vocab_size())


def make_request(strict=None, **fields):
    function = {"name": "dim", "parameters": SCHEMA, "strict": strict}
    tools = [{"type": "function", "function": function}]
    return ChatCompletionRequest(messages=[], tools=tools, **fields)


def call(level):
    text = json.dumps({"name": "dim", "arguments": {"level": level}})
    return f"<tool_call>\n{text}\n</tool_call>"


def allows(backend, text, **fields):
    request, tokenizer = make_request(**fields), backend.tokenizer
    parser = ParserManager.get_parser("hermes", None, True)(tokenizer, request.tools)
    tag = parser.adjust_request(request).extract_structured_outputs().exact_tag
    grammar = backend.compile_grammar(StructuredOutputOptions.STRUCTURAL_TAG, tag)
    ids = tokenizer.encode(text, add_special_tokens=False)
    return grammar.accept_tokens("", [*ids, tokenizer.eos_token_id])


@pytest.mark.parametrize("strict", [None, True, False])
def test_a_required_call_follows_its_schema_unless_the_tool_opts_out(backend, strict):
    fields = {"tool_choice": "required", "strict": strict}
    assert allows(backend, call(3), **fields)
    assert allows(backend, call(4), **fields) == (strict is False)


def test_auto_allows_a_call_or_the_formatted_answer(backend):
    fields = {"tool_choice": "auto", "response_format": {"type": "json_object"}}
    assert allows(backend, call(3), **fields)
    assert allows(backend, '{"a": 1}', **fields)
    assert not allows(backend, "Hello", **fields)


def test_a_parser_sees_the_type_behind_a_reference():
    properties = find_tool_properties(make_request().tools, "dim")
    assert properties["level"]["type"] == ["integer"]
