import pytest

pytestmark = pytest.mark.once

FIELDS = {
    "regex": "a",
    "json": {"type": "null"},
    "choice": ["a"],
    "grammar": 'start: "a"',
}
ROUTES = {
    "completions": {"prompt": "bada"},
    "chat/completions": {"messages": [{"role": "user", "content": "bada"}]},
    "chat/completions/batch": {"messages": [[{"role": "user", "content": "bada"}]]},
    "responses": {"input": "bada"},
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", FIELDS)
def test_a_400_names_the_replacement(server, route, kind):
    body = {"model": "tiny", f"guided_{kind}": FIELDS[kind]} | ROUTES[route]
    answer = server.http.post(f"/v1/{route}", json=body)
    assert answer.status_code == 400
    assert f'"structured_outputs": {{"{kind}"' in answer.json()["error"]["message"]


def test_a_request_that_loses_nothing_is_served(server):
    assert server.complete(guided_regex=None, guided_decoding_backend="x").is_success
    both = server.complete(guided_choice=["a"], structured_outputs={"choice": ["a"]})
    assert both.json()["choices"][0]["text"] == "a"
