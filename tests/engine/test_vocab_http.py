"""The vocabulary patches behind a real `vllm serve`."""

import pytest

from engines import PROMPT


def test_each_vocabulary_line_is_logged_once(server):
    log = server.log.read_text()
    assert log.count("Vocabulary sizes differ") == 1
    assert log.count("vocab_limit=auto masks 32 of 1032 ids") == 1


def test_an_id_without_a_token_has_empty_text(server):
    answer = server.complete([*PROMPT, 1010, 300], echo=True, logprobs=5).json()
    tokens = answer["choices"][0]["logprobs"]["tokens"]
    assert tokens[len(PROMPT)] == "" != tokens[len(PROMPT) + 1]


@pytest.mark.v1
def test_so_it_has_on_the_other_routes(server):
    answer = server.complete([*PROMPT, 1010, 300], prompt_logprobs=5).json()
    (choice,) = answer["choices"]
    assert choice["prompt_logprobs"][len(PROMPT)]["1010"]["decoded_token"] == ""
    assert (
        server.http.post("/detokenize", json={"tokens": [1010]}).json()["prompt"] == ""
    )

    chat = server.client.chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": "bada"}],
        max_tokens=2,
        logprobs=True,
        top_logprobs=20,
    )
    assert "" in [top.token for top in chat.choices[0].logprobs.content[0].top_logprobs]


@pytest.mark.parametrize(
    "body",
    [
        pytest.param({"allowed_token_ids": [1005]}, marks=pytest.mark.v1),
        {"logit_bias": {1005: 5}},
    ],
)
def test_asking_for_a_masked_id_is_a_400(server, body):
    answer = server.complete(**body)
    assert answer.status_code == 400
    assert "1005" in answer.text and "vocab_limit" in answer.text
