# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A request past its budget gets a 400, and the server goes on."""

import pytest
import requests

from tests.utils import RemoteOpenAIServer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIMITS = {
    "VLLM_MAX_REQUEST_SEQUENCES": "8",
    "VLLM_MAX_REQUEST_COPIED_MIB": "1",
    "VLLM_MAX_GRAMMAR_COMPILE_SECONDS": "2",
}
# A few kilobytes that keep xgrammar busy for minutes.
COSTLY_SCHEMA = {
    "type": "object",
    "properties": {f"p{n}": {} for n in range(300)},
    "minProperties": 100,
    "maxProperties": 200,
}

pytestmark = pytest.mark.skip_global_cleanup


@pytest.fixture(scope="module")
def server():
    args = ["--host=127.0.0.1", "--enforce-eager", "--max-model-len=128"]
    args += [f"--kv-cache-memory-bytes={64 << 20}"]
    with RemoteOpenAIServer(MODEL, args, env_dict=LIMITS) as server:
        yield server


def complete(server, **fields):
    body = {"model": MODEL, "prompt": "Hi", "max_tokens": 2} | fields
    return requests.post(server.url_for("v1/completions"), json=body, timeout=120)


def nested(depth: int):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": ["Hi"] * 2, "n": 4},
        {"stop": "x" * 200_000, "n": 2},
        {"kv_transfer_params": nested(64)},
    ],
    ids=["sequences", "copies", "nesting"],
)
def test_within_the_budget(server, fields):
    assert complete(server, **fields).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("variable", "fields"),
    [
        ("VLLM_MAX_REQUEST_SEQUENCES", {"prompt": ["Hi"] * 3, "n": 3}),
        ("VLLM_MAX_REQUEST_COPIED_MIB", {"stop": "x" * 200_000, "n": 8}),
        ("VLLM_MAX_REQUEST_NESTING", {"kv_transfer_params": nested(65)}),
        (
            "VLLM_MAX_GRAMMAR_COMPILE_SECONDS",
            {"structured_outputs": {"json": COSTLY_SCHEMA}},
        ),
    ],
)
def test_past_the_budget(server, variable, fields, stream):
    answer = complete(server, stream=stream, **fields)
    assert answer.status_code == 400 and variable in answer.text
    assert complete(server).status_code == 200


def test_an_ordinary_grammar_is_served(server):
    answer = complete(server, structured_outputs={"choice": ["yes"]}, max_tokens=8)
    assert answer.json()["choices"][0]["text"] == "yes"


def test_beam_search_would_ignore_a_grammar(server):
    fields = {"structured_outputs": {"choice": ["yes"]}, "use_beam_search": True}
    answer = complete(server, **fields)
    assert answer.status_code == 400 and "Beam search would ignore" in answer.text
