"""Clients of older releases, and the examples of docs/migrating.md."""

import json
import re
from pathlib import Path

import jsonschema
import pytest

from engines import PROMPT, SERVE, V1, engine, run_command
from processors import FAULTY

pytestmark = pytest.mark.once

PAGE = Path(__file__).parents[2] / "docs" / "migrating.md"
SAID = [{"role": "user", "content": "bada"}]
ROUTES = {
    "completions": {"prompt": "bada", "max_tokens": 40},
    "chat/completions": {"messages": SAID, "max_tokens": 40},
}
if V1:
    ROUTES["chat/completions/batch"] = {"messages": [SAID], "max_tokens": 40}
    ROUTES["responses"] = {"input": "bada", "max_output_tokens": 40}
SCHEMA = {"type": "object", "properties": {"a": {"enum": [7]}}, "required": ["a"]}
FIELDS = {
    "guided_regex": ("{[7]}", "{7}"),
    "guided_json": (SCHEMA, '{"a": 7}'),
    "guided_choice": (["bada"], "bada"),
    "guided_grammar": ('root ::= "(" [7] ")"', "(7)"),
}


def post(server, route="completions", **fields):
    return server.http.post(
        f"/v1/{route}", json={"model": "tiny"} | ROUTES[route] | fields
    )


def text_of(answer):
    assert answer.is_success, answer.text
    body = answer.json()
    if "output" in body:
        return body["output"][0]["content"][0]["text"]
    first = body["choices"][0]
    return first["text"] if "text" in first else first["message"]["content"]


def test_a_grammar(server):
    assert text_of(post(server, guided_grammar='start: "7"~3')) == "777"


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("field", FIELDS)
def test_each_field_on_each_route(server, route, field):
    value, expected = FIELDS[field]
    answer = post(server, route, guided_decoding_backend="outlines", **{field: value})
    assert text_of(answer) == expected


def test_the_whitespace_pattern_and_a_schema_as_text(server):
    for pattern, expected in [("", '{"a":7}'), (r"\n", '{\n"a"\n:\n7\n}')]:
        fields = {
            "guided_json": json.dumps(SCHEMA),
            "guided_whitespace_pattern": pattern,
        }
        fields["response_format"] = {"type": "json_object"}
        assert text_of(post(server, **fields)) == expected


def test_several_sequences_streamed(server):
    texts = ["", ""]
    for part in server.client.completions.create(
        model="tiny",
        prompt=PROMPT,
        n=2,
        stream=True,
        extra_body={"guided_regex": "[ab]{3}"},
    ):
        texts[part.choices[0].index] += part.choices[0].text
    assert all(re.fullmatch("[ab]{3}", text) for text in texts)


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": SCHEMA, "response_format": {"type": "json_object"}},
        {"guided_json": SCHEMA, "use_beam_search": False},
        # 0.3.3 has always counted an empty list as a second constraint.
        pytest.param(
            {"guided_json": SCHEMA, "guided_choice": []}, marks=pytest.mark.v1
        ),
        {"guided_regex": '{"a": 7}', "response_format": {"type": "json_object"}},
        {"guided_choice": ['{"a": 7}'], "structured_outputs": {"choice": ['{"a": 7}']}},
        {
            "guided_choice": ['{"a": 7}', "b"],
            "logits_processors": [{"name": "regex", "args": {"pattern": "[^b]+"}}],
        },
    ],
)
def test_beside_another_constraint(server, fields):
    assert text_of(post(server, **fields)) == '{"a": 7}'


def test_fields_without_a_constraint_change_nothing(server):
    unset = dict.fromkeys(FIELDS) | {"guided_decoding_backend": "xgrammar"}
    assert text_of(post(server, temperature=0, **unset)) == text_of(
        post(server, temperature=0)
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"guided_regex": "a", "guided_grammar": 'start: "a"'}, "only one of"),
        ({"guided_regex": "a("}, "position 1"),
        ({"guided_json": {"uniqueItems": True, "contains": {}}}, "$.uniqueItems"),
        ({"guided_json": {"type": "text"}}, "$.type"),
        ({"guided_json": "null"}, "must be an object"),
        ({"structural_tag": "{}"}, "structural_tag is not supported"),
        ({"logits_processors": ["os.system"]}, "not allowed here"),
    ],
)
def test_refusals(server, fields, message):
    answer = post(server, **fields)
    assert answer.status_code == 400 and message in answer.text


def test_the_qualname_form(server):
    entry = {"qualname": FAULTY.replace(":", "."), "args": ["raise"]}
    assert "ZeroDivisionError" in post(server, logits_processors=[entry]).text


@pytest.mark.v0
def test_beam_search_keeps_upstreams_fields():
    from vllm.entrypoints.openai.protocol import CompletionRequest

    body = {
        "model": "tiny",
        "prompt": "a",
        "guided_regex": "a",
        "use_beam_search": True,
    }
    request = CompletionRequest(**body)
    assert (request.guided_regex, request.logits_processors) == ("a", None)


@pytest.mark.v1
def test_no_route_ignores_a_constraint(full_server):
    from routes import MESSAGES, RESPONSES, SCORING, TOKENS, send

    choice = [{"name": "choice", "args": {"choices": ["a"]}}]
    for route, fields in [
        (MESSAGES, {"guided_regex": "a"}),
        (MESSAGES, {"structured_outputs": {"regex": "a"}}),
        (RESPONSES, {"response_format": {"type": "json_object"}}),
        (TOKENS, {"guided_json": {}}),
        (TOKENS, {"logits_processors": choice}),
        (TOKENS, {"sampling_params": {"guided_decoding": {"regex": "a"}}}),
        (SCORING, {"guided_choice": ["a"]}),
    ]:
        status, text = send(full_server, route, fields)
        assert status == 400 and "not supported on this route" in text, (route, fields)
    inside = {"sampling_params": {"max_tokens": 3, "logits_processors": choice}}
    assert send(full_server, TOKENS, inside)[0] == 200


@pytest.mark.v1
def test_run_batch(padded, tmp_path):
    broken_tag = {"type": "structural_tag", "format": {"type": "nothing"}}
    wrong = {"guided_regex": ("a(", ""), "response_format": (broken_tag, "")}
    lines = [
        {"custom_id": field, "method": "POST", "url": "/v1/chat/completions"}
        | {"body": {"model": "tiny", field: value} | ROUTES["chat/completions"]}
        for field, (value, _) in (FIELDS | wrong).items()
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    command = [SERVE[0], "run-batch", *SERVE[2:]]
    command += ["-i", tmp_path / "in", "-o", tmp_path / "out"]
    command += ["--kernel-config", '{"enable_jit_warmup": false}']
    command += ["--model", padded, "--served-model-name=tiny", "--dtype=float32"]
    ran = run_command(command)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    done = map(json.loads, (tmp_path / "out").read_text().splitlines())
    responses = {each["custom_id"]: each["response"] for each in done}
    assert [responses.pop(field)["status_code"] for field in wrong] == [400, 400]
    assert {
        field: response["body"]["choices"][0]["message"]["content"]
        for field, response in responses.items()
    } == {field: text for field, (_, text) in FIELDS.items() if field not in wrong}


def examples(marker):
    blocks = re.findall(r"(?s)```python\n(.*?)```", PAGE.read_text())
    assert all("client." in block or "llm." in block for block in blocks)
    return [block for block in blocks if marker in block]


def test_the_pages_http_examples(server):
    results = []
    for block in examples("client."):
        exec(block, names := {"client": server.client, "model": "tiny"})
        results.append((names["text"], names.get("schema")))
    (choice, _), (number, _), (answer, schema) = results
    assert choice in ("positive", "negative") and re.fullmatch(r"\d{3}-\d{4}", number)
    jsonschema.validate(json.loads(answer), schema)


def test_the_pages_python_example(padded):
    (block,) = examples("llm.")
    with engine(padded) as llm:
        exec(block, names := {"llm": llm})
    assert json.loads(names["text"]).keys() == {"mood", "is_urgent"}
    names["Ticket"].model_validate_json(names["text"])
