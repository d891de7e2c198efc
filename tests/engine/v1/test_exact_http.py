"""The openai client, unchanged, on a server with reasoning, adapters and jumps.

On the GPU model runner it also speculates, under async scheduling.
"""

import json
from typing import Annotated

import openai
import pydantic
import pytest

from adapters import LAYERS, save_adapter
from engines import NGRAM, serve
from routes import WITH_SCHEMAS, send, with_schema
from thinking import THOUGHT, ids

ASKED = [{"role": "user", "content": "talk"}]
REFUSED = {"type": "integer", "minimum": 2, "maximum": 3, "not": {"multipleOf": 2}}
"""`exact` refuses it, and xgrammar ignores its `not`."""


class Order(pydantic.BaseModel):
    """Stock refuses a set."""

    ids: set[Annotated[int, pydantic.Field(ge=1, le=2)]] = pydantic.Field(min_length=2)
    by: Annotated[str, pydantic.Field(pattern="^[A-Z]+$", max_length=2)]


@pytest.fixture(scope="module")
def server(thinker, runner, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    adapter = save_adapter(folder / "a", thinker, targets=LAYERS["targets"])
    flags = ["--reasoning-parser=qwen3", "--jump-forward", "--enable-scale-out"]
    flags += ["--enable-lora", "--lora-dtype=bfloat16", "--max-lora-rank=8"]
    flags += [f"--lora-modules=tuned={adapter.lora_path}"]
    if runner == "gpu":
        flags += [f"--speculative-config={json.dumps(NGRAM | {'method': 'ngram_gpu'})}"]
    with serve(thinker, folder / "log", *flags) as server:
        yield server


@pytest.mark.parametrize("model", ["tiny", "tuned"])
def test_parse(server, model):
    answer = server.client.chat.completions.parse(
        model=model, messages=ASKED, response_format=Order, n=2, temperature=0.2, seed=0
    )
    for choice in answer.choices:
        assert choice.message.reasoning == THOUGHT
        assert choice.message.parsed.ids == {1, 2}
        assert len(json.loads(choice.message.content)["ids"]) == 2
    assert len(answer.choices) == 2


def test_a_parsed_stream(server):
    with server.client.chat.completions.stream(
        model="tiny", messages=ASKED, response_format=Order, temperature=0
    ) as stream:
        (choice,) = stream.get_final_completion().choices
    assert choice.message.parsed.ids == {1, 2}


@pytest.mark.parametrize("model", ["tiny", "tuned"])
def test_responses(server, model):
    answer = server.client.responses.parse(
        model=model, input="talk", text_format=Order, temperature=0
    )
    assert answer.output[0].content[0].text == THOUGHT
    assert answer.output_parsed.ids == {1, 2}


@pytest.mark.once
@pytest.mark.parametrize("route", WITH_SCHEMAS)
def test_every_route_uses_it(server, route):
    before = server.metric("constraint_fallbacks_total")
    status, text = send(server, route, with_schema(route, Order.model_json_schema()))
    assert status == 200, text
    assert server.metric("constraint_fallbacks_total") == before


@pytest.mark.once
@pytest.mark.parametrize("stream", [False, True])
def test_another_backends_answer_is_counted_and_validated(server, stream):
    def ask(banned):
        named = {"name": "odd", "schema": REFUSED}
        answer = server.client.chat.completions.create(
            model="tiny",
            messages=ASKED,
            response_format={"type": "json_schema", "json_schema": named},
            logit_bias={ids(banned)[0]: -100},
            temperature=0,
            stream=stream,
        )
        if not stream:
            return answer.choices[0].message.content
        return "".join(part.choices[0].delta.content or "" for part in answer)

    labels = {"kind": "json", "backend": "xgrammar"}
    before = server.metric("constraint_fallbacks_total", **labels)
    assert ask(banned="2") == "3"
    with pytest.raises(openai.APIError, match=r"\$ fails not"):
        ask(banned="3")
    assert server.metric("constraint_fallbacks_total", **labels) == before + 2
