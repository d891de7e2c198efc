# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A choice lists the tokens that jump-forward has appended."""

import pytest
import requests

from tests.utils import RemoteOpenAIServer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPEC = {"name": "regex", "args": {"pattern": "[0-9] is the number of the order"}}
BODIES = {
    "v1/completions": {"prompt": "Order "},
    "v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
}

pytestmark = pytest.mark.skip_global_cleanup


@pytest.fixture(scope="module")
def server():
    args = ["--host=127.0.0.1", "--enforce-eager", "--max-model-len=128"]
    args += [f"--kv-cache-memory-bytes={64 << 20}", "--jump-forward"]
    with RemoteOpenAIServer(MODEL, args) as server:
        yield server


def choice(server, route, **fields):
    body = {"model": MODEL, "logits_processors": [SPEC]} | BODIES[route] | fields
    return requests.post(server.url_for(route), json=body).json()["choices"][0]


@pytest.mark.parametrize("route", BODIES)
def test_all_but_the_first_token_are_listed(server, route):
    found = choice(server, route, return_token_ids=True)
    assert found["jumped_positions"] == list(range(1, len(found["token_ids"])))


@pytest.mark.parametrize("route", BODIES)
def test_a_choice_without_tokens_lacks_the_field(server, route):
    assert "jumped_positions" not in choice(server, route)
