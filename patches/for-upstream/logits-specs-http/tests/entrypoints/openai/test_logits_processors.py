# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The `logits_processors` field of request bodies."""

import json

import pytest
import requests

from tests.utils import RemoteOpenAIServer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [{"role": "user", "content": "Hi"}]
BODIES = {
    "v1/completions": {"prompt": "Hi", "max_tokens": 3},
    "v1/chat/completions": {"messages": MESSAGES, "max_tokens": 3},
    "v1/messages": {"messages": MESSAGES, "max_tokens": 3},
    "v1/responses": {"input": "Hi", "max_output_tokens": 3},
}

pytestmark = pytest.mark.skip_global_cleanup


@pytest.fixture(scope="module")
def server():
    args = ["--host=127.0.0.1", "--enforce-eager", "--max-model-len=128"]
    args += [f"--kv-cache-memory-bytes={64 << 20}"]
    with RemoteOpenAIServer(MODEL, args) as server:
        yield server


@pytest.fixture(scope="module")
def only_z(server):
    answer = requests.post(server.url_for("tokenize"), json={"prompt": "Z"})
    return [{"name": "allow_tokens", "args": {"ids": answer.json()["tokens"]}}]


def post(server, route, **fields):
    body = {"model": MODEL} | BODIES[route] | fields
    return requests.post(server.url_for(route), json=body)


@pytest.mark.parametrize("route", BODIES)
def test_a_processor_is_applied(server, only_z, route):
    answer = post(server, route, logits_processors=only_z)
    assert answer.status_code == 200 and '"ZZZ"' in answer.text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"name": "nope"}, "Known names"),
        ({"name": "package.module:Processor"}, "not allowed"),
        ({"name": "allow_tokens", "arguments": {}}, "arguments"),
    ],
)
def test_a_wrong_spec_is_a_400(server, spec, cause, stream):
    answer = post(server, "v1/completions", logits_processors=[spec], stream=stream)
    # A stream may have begun. Then the error is its first event.
    assert stream or answer.status_code == 400
    error = json.loads(answer.text.splitlines()[0].removeprefix("data: "))["error"]
    assert error["code"] == 400 and cause in error["message"]


def test_beam_search_would_ignore_them(server, only_z):
    fields = {"logits_processors": only_z, "use_beam_search": True}
    answer = post(server, "v1/completions", **fields)
    assert answer.status_code == 400 and "beam search" in answer.text


def test_the_names_are_listed(server):
    answer = requests.get(server.url_for("v1/logits_processors"))
    assert answer.status_code == 200
    listed = {entry["name"]: entry["arguments"] for entry in answer.json()["data"]}
    assert [argument["name"] for argument in listed["allow_tokens"]] == ["ids"]
