# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The `guided_*` fields of older clients become logits processors."""

import pytest
from fastapi import Depends, FastAPI
from fastapi.testclient import TestClient

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.serve.utils.api_utils import validate_json_request
from vllm.exceptions import VLLMValidationError

BODIES = {
    CompletionRequest: {"prompt": "Hi"},
    ChatCompletionRequest: {"messages": [{"role": "user", "content": "Hi"}]},
    ResponsesRequest: {"input": "Hi"},
}

pytestmark = pytest.mark.skip_global_cleanup


def sampling_params(request_type=CompletionRequest, **fields):
    request = request_type.model_validate(BODIES[request_type] | fields)
    return request.to_sampling_params(16, {})


@pytest.mark.parametrize("request_type", BODIES)
@pytest.mark.parametrize(
    ("field", "value", "name", "argument"),
    [
        ("guided_regex", "[0-9]+", "regex", "pattern"),
        ("guided_choice", ["yes", "no"], "choice", "choices"),
        ("guided_json", {"type": "object"}, "json_schema", "schema"),
        ("guided_grammar", 'root ::= "a"', "grammar", "grammar"),
    ],
)
def test_each_field_becomes_a_spec(request_type, field, value, name, argument):
    (spec,) = sampling_params(request_type, **{field: value}).logits_processors
    assert (spec.name, spec.args[argument]) == (name, value)


def test_a_constraint_in_both_forms_is_applied_once():
    params = sampling_params(guided_regex="a+", structured_outputs={"regex": "a+"})
    assert params.structured_outputs.regex == "a+" and not params.logits_processors


def test_two_constraints_are_refused():
    with pytest.raises(VLLMValidationError, match="only one of"):
        sampling_params(guided_regex="a", guided_choice=["a"])


def test_a_route_that_would_drop_a_constraint_refuses_it():
    app = FastAPI()
    app.post("/v1/messages", dependencies=[Depends(validate_json_request)])(lambda: {})
    client = TestClient(app)
    assert client.post("/v1/messages", json={}).status_code == 200
    with pytest.raises(VLLMValidationError, match="guided_regex is not supported"):
        client.post("/v1/messages", json={"guided_regex": "a"})
