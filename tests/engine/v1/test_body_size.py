"""The limit on a body's values, on a server."""

import json
import urllib.error
import urllib.request

import pytest

from bystander import streaming_bystander
from costly import nested
from routes import CHAT, COMPLETIONS, LEAST, send
from vllm import SamplingParams

pytestmark = pytest.mark.once

JSON = {"Content-Type": "application/json"}
REFUSAL = "the limit is 2,000,000 objects"
# It never ends, so a parser would give another error.
PAST_THE_LIMIT = b'{"model": "tiny", "a": [' + b"{}," * 2_000_000


def test_four_million_objects(full_server):
    fields = {"kv_transfer_params": {"a": [{"a": 10}] * 4_000_000}}
    with streaming_bystander(full_server):
        status, text = send(full_server, COMPLETIONS, fields)
    assert status == 400 and REFUSAL in text and "VLLM_MAX_REQUEST_VALUES" in text


def test_each_route_refuses_before_it_parses(full_server):
    paths = full_server.http.get("/openapi.json").json()["paths"]
    routes = {path for path in paths if "requestBody" in paths[path].get("post", {})}
    assert routes >= LEAST.keys()
    for route in [*routes, "/invocations"]:
        answer = full_server.http.post(route, content=PAST_THE_LIMIT, headers=JSON)
        assert answer.status_code == 400 and REFUSAL in answer.text, route


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_chunked_body(full_server, encoding):
    body = PAST_THE_LIMIT.decode().encode(encoding)
    chunks = (body[start : start + 9999] for start in range(0, len(body), 9999))
    answer = full_server.http.post(CHAT, content=chunks, headers=JSON)
    assert answer.request.headers["Transfer-Encoding"] == "chunked"
    assert answer.status_code == 400 and REFUSAL in answer.text


def test_a_client_that_closes_its_connections_gets_the_cause(full_server):
    url = str(full_server.http.base_url.join(CHAT))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError) as caught:
        direct.open(urllib.request.Request(url, PAST_THE_LIMIT * 8, JSON))
    assert REFUSAL in json.load(caught.value)["error"]["message"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: [[300] * 10**6] * 4,
        lambda: [[0.25] * 4096] * 600,
        lambda: "QUJD" * 10**7,
        lambda: '{"a": [""]}, \\' * 10**6,
    ],
    ids=["token ids", "floats", "base64", "JSON in a string"],
)
def test_what_is_large_but_has_few_values(full_server, make):
    assert send(full_server, COMPLETIONS, {"ignored": make()})[0] == 200


def test_nesting_is_checked_where_no_body_was_measured():
    """As in Ray Serve, which has an HTTP app of its own."""
    from vllm.exceptions import VLLMValidationError
    from vllm.limits.v1.config.request_budget import RequestBudget
    from vllm.limits.v1.frontend.body_size import is_body_shallow
    from vllm.limits.v1.frontend.request_values import check_values

    budget = RequestBudget(is_shallow_json=is_body_shallow())
    params = SamplingParams(extra_args={"a": nested(65)}, _budget=budget)
    with pytest.raises(VLLMValidationError, match="nested deeper"):
        check_values(params, None)
