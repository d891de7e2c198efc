"""Tool calls of unchanged clients, on a server with reasoning, adapters and jumps.

On the GPU model runner it also speculates. Left to itself, the model answers "call"
with a call of `weather` that has `{"hot": true}`, and "talk" with text.
"""

import asyncio
import json
from typing import Annotated, Literal

import anthropic
import instructor
import jsonschema
import openai
import pydantic
import pytest
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider
from transformers import LlamaForCausalLM

from adapters import LAYERS, save_adapter
from engines import NGRAM, serve
from processors import spec
from thinking import ANSWER, THOUGHT, TOKENIZER, ids

once = pytest.mark.once
streamed_too = pytest.mark.parametrize("stream", [False, True])


class Place(pydantic.BaseModel):
    level: Literal[1, 2]


class Trip(pydantic.BaseModel):
    """A trip."""

    code: Annotated[str, pydantic.Field(pattern="^[A-Z]+$", max_length=2)]
    place: Place


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


def tool(schema, name="weather", **strict):
    function = {"name": name, "parameters": schema} | strict
    return {"type": "function", "function": function}


def preferring(*tokens):
    """Options that skip the reasoning, and favour the tokens, the first one most."""
    bias = {ids(each)[0]: 100 - 25 * at for at, each in enumerate(tokens)}
    skip = {"chat_template_kwargs": {"enable_thinking": False}}
    return {"logit_bias": bias, "extra_body": skip}


FREE = {"hot": True}
HOT = object_of(hot={"enum": [7]}) | {"additionalProperties": False}
NAMED = {"type": "function", "function": {"name": "weather"}}
CALLED = [("weather", {"hot": 7})]
ODD = object_of(
    n={"type": "integer", "minimum": 2, "maximum": 3, "not": {"multipleOf": 2}}
)
"""`exact` refuses it, and xgrammar ignores its `not`."""
NO_CALL = {ids("<tool_call>")[0]: -100}


@pytest.fixture(scope="module")
def terse(thinker, tmp_path_factory):
    """The same model, but that it writes whitespace only where it must."""
    model, folder = (
        LlamaForCausalLM.from_pretrained(thinker),
        tmp_path_factory.mktemp("m"),
    )
    blanks = [i for i in range(len(TOKENIZER)) if TOKENIZER.decode(i).isspace()]
    head = model.lm_head.weight.data
    head[blanks] = 2 * head.median(0).values  # Training has lowered most rows' scores.
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return str(folder)


def start(model, folder, *flags):
    """The server is greedy, and has room for the clients' default `max_tokens`."""
    flags += ("--reasoning-parser=qwen3", "--enable-auto-tool-choice", "--jump-forward")
    flags += ('--override-generation-config={"temperature": 0, "max_new_tokens": 150}',)
    flags += ('--hf-overrides={"max_position_embeddings": 20000}',)
    return serve(model, folder / "log", *flags)


def ask(server, tools, choice="required", question="call", stream=False, **options):
    """The only choice's content, and each call's name and arguments."""
    body = {"model": "tiny", "messages": [{"role": "user", "content": question}]}
    body |= ({"tools": tools, "tool_choice": choice} if tools else {}) | options
    answer = server.client.chat.completions.create(**body, stream=stream)
    choices = [each.choices[0] for each in (answer if stream else [answer])]
    assert choices[-1].finish_reason in ("stop", "tool_calls"), choices
    parts = [each.delta if stream else each.message for each in choices]
    calls = []
    for call in (each.function for part in parts for each in part.tool_calls or ()):
        calls += [[call.name, ""]] if call.name else []
        calls[-1][1] += call.arguments or ""
    content = "".join(part.content or "" for part in parts)
    return content, [(name, json.loads(arguments)) for name, arguments in calls]


def arguments(server, schema, choice=NAMED, strict=None, **options):
    """Those of the only call of a tool with this schema."""
    tools = [tool(schema) if strict is None else tool(schema, strict=strict)]
    _, ((_, found),) = ask(server, tools, choice, **options)
    return found


def respond(server, choice, question="call", stream=False, **options):
    """`ask` for the Responses route, with one tool."""
    tools = [{"type": "function", "name": "weather", "parameters": HOT}]
    answer = server.client.responses.create(
        model="tiny",
        input=question,
        tools=tools,
        tool_choice=choice,
        stream=stream,
        **options,
    )
    answer = list(answer)[-1].response if stream else answer
    assert answer.status == "completed" and answer.output[0].content[0].text == THOUGHT
    calls = [each for each in answer.output if each.type == "function_call"]
    return answer.output_text, [(c.name, json.loads(c.arguments)) for c in calls]


def fallbacks(server):
    return server.metric("constraint_fallbacks_total")


def address(server):
    return str(server.http.base_url).rstrip("/")


class EitherStyle:
    @pytest.mark.parametrize("route", ["chat", "responses", "messages"])
    @once
    def test_instructor(self, server, route):
        options = {"model": "tiny", "messages": [{"role": "user", "content": "call"}]}
        if route == "messages":
            own = anthropic.Anthropic(base_url=address(server), api_key="-")
            client, options["max_tokens"] = instructor.from_anthropic(own), 150
        elif route == "responses":
            mode = instructor.Mode.RESPONSES_TOOLS
            client = instructor.from_openai(server.client, mode=mode)
        else:
            client = instructor.from_openai(server.client)
        faults = []
        client.on("parse:error", faults.append)
        assert isinstance(client.create(response_model=Trip, **options), Trip)
        assert not faults

    @pytest.mark.parametrize("route", ["chat", "responses", "messages"])
    @once
    def test_pydantic_ai(self, server, route, monkeypatch):
        monkeypatch.setenv("PYDANTIC_AI_NO_VERSION_CHECK", "1")
        if route == "messages":
            provider = AnthropicProvider(base_url=address(server), api_key="-")
            model = AnthropicModel("tiny", provider=provider)
        else:
            provider = OpenAIProvider(base_url=f"{address(server)}/v1", api_key="-")
            kind = OpenAIChatModel if route == "chat" else OpenAIResponsesModel
            model = kind("tiny", provider=provider)
        result = asyncio.run(Agent(model, output_type=Trip).run("call"))
        assert isinstance(result.output, Trip) and result.usage.requests == 1

    def test_names_and_keys_jump_and_a_stream_is_the_same(self, server):
        tools = [tool(object_of(FIRSTKEY={"enum": [7]}, NEXTKEY={"enum": [8]}), "NAME")]
        named = {"type": "function", "function": {"name": "NAME"}}
        expected = "", [("NAME", {"FIRSTKEY": 7, "NEXTKEY": 8})]
        for stream in (False, True):
            before = server.metric("jump_forward_tokens_total")
            assert ask(server, tools, named, stream=stream) == expected
            jumped = server.metric("jump_forward_tokens_total") - before
            assert jumped > len("NAME" + "FIRSTKEY" + "NEXTKEY")

    @once
    @streamed_too
    def test_a_pattern_and_a_length_both_hold(self, server, stream):
        schema = object_of(a={"type": "string", "pattern": "^[A-Z]+$", "maxLength": 12})
        options = preferring("Z") | {"stream": stream}
        assert arguments(server, schema, strict=True, **options) == {"a": "Z" * 12}

    @once
    def test_a_multiple_holds(self, server):
        price = {"type": "number", "multipleOf": 0.01, "minimum": 0, "maximum": 9}
        found = arguments(server, object_of(a=price), strict=True, **preferring(*".3"))
        assert found == {"a": 3.33}

    @once
    def test_a_model_that_prefers_whitespace_ends_its_call(self, server):
        schema = object_of(a={"type": "array", "items": {"enum": [7]}, "maxItems": 1})
        found = arguments(server, schema, strict=True, **preferring("\n"))
        jsonschema.validate(found, schema)

    @once
    def test_a_required_call_does_not_fall_back(self, server):
        before = fallbacks(server)
        assert ask(server, [tool(HOT)], parallel_tool_calls=False) == ("", CALLED)
        assert fallbacks(server) == before


class TestJson(EitherStyle):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, terse, runner, tmp_path_factory):
        folder = tmp_path_factory.mktemp("server")
        adapter = save_adapter(folder / "a", terse, targets=LAYERS["targets"])
        flags = ["--tool-call-parser=hermes", "--enable-scale-out"]
        flags += ["--enable-lora", "--lora-dtype=bfloat16", "--max-lora-rank=8"]
        flags += [f"--lora-modules=tuned={adapter.lora_path}"]
        if runner == "gpu":
            drafts = json.dumps(NGRAM | {"method": "ngram_gpu"})
            flags += [f"--speculative-config={drafts}"]
        with start(terse, folder, *flags) as server:
            yield server

    @once
    @streamed_too
    @pytest.mark.parametrize("choice", [NAMED, "required"], ids=["named", "required"])
    def test_a_call_that_must_come_follows_its_schema(self, server, choice, stream):
        assert ask(server, [tool(HOT)], choice, stream=stream) == ("", CALLED)

    @once
    @streamed_too
    @pytest.mark.parametrize("is_named", [False, True])
    def test_so_does_one_in_a_response(self, server, is_named, stream):
        choice = {"type": "function", "name": "weather"} if is_named else "required"
        assert respond(server, choice, stream=stream) == ("", CALLED)

    @once
    @pytest.mark.parametrize("question", ["call", "rush"])
    def test_under_auto_a_strict_tool_does(self, server, question):
        assert ask(server, [tool(HOT, strict=True)], "auto", question) == ("", CALLED)

    @once
    def test_under_auto_text_and_other_tools_stay_free(self, server):
        assert ask(server, [tool(HOT, strict=True)], "auto", "talk") == (ANSWER, [])
        assert arguments(server, HOT, "auto") == FREE

    @once
    @pytest.mark.parametrize("choice", [NAMED, "required"], ids=["named", "required"])
    def test_a_tool_that_says_it_is_not_strict_stays_free(self, server, choice):
        assert arguments(server, HOT, choice, strict=False) == FREE

    def test_parsed_choices_of_an_adapter(self, server):
        answer = server.client.chat.completions.parse(
            model="tuned",
            messages=[{"role": "user", "content": "call"}],
            tools=[openai.pydantic_function_tool(Place)],
            tool_choice="required",
            n=2,
            temperature=0.2,
            seed=0,
        )
        for choice in answer.choices:
            assert choice.message.reasoning == THOUGHT
            assert isinstance(
                choice.message.tool_calls[0].function.parsed_arguments, Place
            )
        assert len(answer.choices) == 2

    @pytest.mark.gpu_runner
    def test_drafts_are_accepted_and_stay_within_the_schema(self, server):
        schema = object_of(a={"type": "string", "pattern": "^Z{12}$"})
        before = server.metric("spec_decode_num_accepted_tokens_total")
        # With logprobs nothing jumps.
        assert arguments(server, schema, logprobs=True) == {"a": "Z" * 12}
        assert server.metric("spec_decode_num_accepted_tokens_total") > before

    @once
    def test_parallel_calls_can_be_turned_off(self, server):
        options = preferring("<tool_call>", "}") | {"max_tokens": 60}
        with pytest.raises(AssertionError, match="finish_reason='length'"):
            ask(server, [tool(HOT)], **options)
        options["parallel_tool_calls"] = False
        assert ask(server, [tool(HOT)], **options) == ("", CALLED)

    @once
    @pytest.mark.parametrize(
        "schema",
        [
            ODD,
            object_of(hot={"type": "str"}),
            object_of(hot={"type": "array", "enum": ["a", "b"]}),
            object_of(hot={"$ref": "#/$defs/missing"}),
        ],
        ids=["not", "str", "array", "reference"],
    )
    def test_a_schema_that_cannot_be_enforced_leaves_only_its_tool_free(
        self, server, schema
    ):
        before = fallbacks(server)
        free = ask(server, [tool(schema), tool(HOT, "other")])
        assert free == ("", [("weather", FREE)])
        assert ask(server, [tool(HOT), tool(schema, "other")], NAMED) == ("", CALLED)
        tools = [tool(HOT), tool(schema, "Z")]
        assert ask(server, tools, logit_bias={ids("Z")[0]: -100}) == ("", CALLED)
        assert fallbacks(server) == before

    @once
    @streamed_too
    def test_a_strict_one_falls_back_and_is_validated(self, server, stream):
        def call(digit):
            options = preferring("}", digit) | {"stream": stream}
            return arguments(server, ODD, strict=True, **options)

        labels = {"kind": "structural_tag", "backend": "xgrammar"}
        before = server.metric("constraint_fallbacks_total", **labels)
        assert call("3") == {"n": 3}
        with pytest.raises(openai.APIError, match=r"\$.n fails not"):
            call("2")
        assert server.metric("constraint_fallbacks_total", **labels) == before + 2

    @once
    @streamed_too
    @pytest.mark.parametrize(
        "fields",
        [
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "a", "schema": HOT},
                }
            },
            {"structured_outputs": {"json": HOT}},
            {"logits_processors": [spec("json_schema", schema=HOT)]},
            {"guided_json": HOT},
        ],
        ids=lambda fields: next(iter(fields)),
    )
    def test_auto_gives_a_call_or_the_formatted_answer(self, server, fields, stream):
        options = {"extra_body": fields, "stream": stream}
        assert arguments(server, HOT, "auto", **options) == FREE
        text, calls = ask(server, [tool(HOT)], "auto", logit_bias=NO_CALL, **options)
        assert json.loads(text) == {"hot": 7} and not calls

    @once
    @streamed_too
    def test_so_does_a_response(self, server, stream):
        wanted = {"type": "json_schema", "name": "a", "schema": HOT}
        options = {"text": {"format": wanted}, "stream": stream}
        assert respond(server, "auto", **options) == ("", [("weather", FREE)])
        options["extra_body"] = {"logit_bias": NO_CALL}
        text, calls = respond(server, "auto", **options)
        assert json.loads(text) == {"hot": 7} and not calls

    @once
    def test_a_wrong_spec_beside_tools_is_refused_as_a_spec(self, server):
        fields = {"logits_processors": [spec("regex", pattern="(")]}
        with pytest.raises(openai.BadRequestError, match="spec, .*unterminated"):
            ask(server, [tool(HOT)], "auto", extra_body=fields)

    @once
    @pytest.mark.parametrize("is_older_form", [False, True])
    def test_a_tag_of_ones_own(self, server, is_older_form):
        schema = {"enum": ["A", "B"], "not": {"const": "A"}}
        tag = {"begin": "<tool_call>", "end": "</tool_call>"}
        given = {"triggers": ["<tool_call>"]}
        if is_older_form:
            given["structures"] = [tag | {"schema": schema}]
        else:
            tag["content"] = {"type": "json_schema", "json_schema": schema}
            given = {"format": given | {"type": "triggered_tags", "tags": [tag]}}
        options = {"response_format": {"type": "structural_tag"} | given}
        options["logit_bias"] = {ids("B")[0]: -100}
        assert ask(server, None, question="talk", **options) == (ANSWER, [])
        assert ask(server, None, **options) == ('<tool_call>"B"</tool_call>', [])

    @once
    def test_a_rendered_request_keeps_its_schema(self, server):
        body = {"model": "tiny", "messages": [{"role": "user", "content": "call"}]}
        body |= {"tools": [tool(HOT)], "tool_choice": "required"}
        rendered = server.http.post("/v1/chat/completions/render", json=body).json()
        answer = server.http.post("/inference/v1/generate", json=rendered).json()
        text = TOKENIZER.decode(answer["choices"][0]["token_ids"])
        call = text.partition("<tool_call>")[2].partition("</tool_call>")[0]
        assert json.loads(call)["arguments"] == {"hot": 7}


@once
class TestXmlUnderGuidance(EitherStyle):
    """That backend cannot read a tool parser's tag, so `exact` serves it."""

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, terse, tmp_path_factory):
        flags = ["--tool-call-parser=qwen3_coder"]
        flags += ["--structured-outputs-config.backend=guidance"]
        with start(terse, tmp_path_factory.mktemp("server"), *flags) as server:
            yield server
