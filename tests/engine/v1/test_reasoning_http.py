"""Specs on a server with a reasoning parser and a tool parser."""

import json
from dataclasses import dataclass, field

import anthropic
import openai
import pytest

from engines import serve, wait_until
from processors import FAULTY, RECORDER, faulty, lives, recorder, spec
from thinking import ANSWER, END_OF_THOUGHT, THOUGHT, ids, prompt

YES = spec("choice", choices=["yes"])
WORD = spec("regex", pattern="[a-z]+")
HARMLESS = faulty("raise", at=99)
SCHEMA = {
    "type": "object",
    "properties": {"hot": {"type": "boolean"}},
    "required": ["hot"],
    "additionalProperties": False,
}
CALL_GRAMMAR = 'start: "yes" | <tool_call> %json {"type": "object"} </tool_call>'
ROUTES = ["chat", "responses", "messages"]
everywhere = pytest.mark.parametrize(
    ("route", "stream"), [(route, stream) for route in ROUTES for stream in (0, 1)]
)


@pytest.fixture(scope="module")
def server(thinker, tmp_path_factory):
    flags = ["--reasoning-parser=qwen3", "--tool-call-parser=hermes"]
    flags += ["--enable-auto-tool-choice", "--allowed-logits-processors"]
    flags += [RECORDER, FAULTY, "lm_format_enforcer", "outlines"]
    log = tmp_path_factory.mktemp("server") / "log"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_RESPONSES_API_STORE", "1")
        # Only a worker in another process gets its batches as pickle.
        flags += ["--distributed-executor-backend=mp"]
        with serve(thinker, log, *flags) as server:
            yield server


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    tools: list = field(default_factory=list)


def chat(server, question, stream, body, tool_choice):
    if tool_choice:
        function = {"name": "weather", "parameters": SCHEMA}
        named = {"type": "function", "function": {"name": "weather"}}
        body["tools"] = [{"type": "function", "function": function}]
        body["tool_choice"] = named if tool_choice == "named" else tool_choice
    answer = server.client.chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": question}],
        max_tokens=40,
        stream=stream,
        extra_body=body,
    )
    reply = Reply()
    for part in answer if stream else [answer]:
        message = part.choices[0].delta if stream else part.choices[0].message
        reply.reasoning += getattr(message, "reasoning", None) or ""
        reply.content += message.content or ""
        calls = message.tool_calls or ()
        reply.tools += [call.function.name for call in calls if call.function.name]
    return reply


def responses(server, question, stream, body, tool_choice):
    if tool_choice:
        named = {"type": "function", "name": "weather"}
        body["tools"] = [named | {"parameters": SCHEMA, "strict": False}]
        body["tool_choice"] = named if tool_choice == "named" else tool_choice
    answer = server.client.responses.create(
        model="tiny",
        input=question,
        max_output_tokens=40,
        stream=stream,
        extra_body=body,
    )
    if stream:
        *events, last = answer
        assert last.type == "response.completed", last
        answer = last.response
        deltas = [e.delta for e in events if e.type == "response.output_text.delta"]
        assert "".join(deltas) == answer.output_text
    thoughts = [item for item in answer.output if item.type == "reasoning"]
    return Reply(
        "".join(part.text for item in thoughts for part in item.content),
        answer.output_text,
        [item.name for item in answer.output if item.type == "function_call"],
    )


def messages(server, question, stream, body, tool_choice):
    if tool_choice:
        body["tools"] = [{"name": "weather", "input_schema": SCHEMA}]
        body["tool_choice"] = {
            "auto": {"type": "auto"},
            "required": {"type": "any"},
            "named": {"type": "tool", "name": "weather"},
        }[tool_choice]
    client = anthropic.Anthropic(base_url=str(server.http.base_url), api_key="-")
    request = {"model": "tiny", "max_tokens": 40, "extra_body": body}
    request["messages"] = [{"role": "user", "content": question}]
    if stream:
        with client.messages.stream(**request) as events:
            blocks = events.get_final_message().content
    else:
        blocks = client.messages.create(**request).content
    return Reply(
        "".join(block.thinking for block in blocks if block.type == "thinking"),
        "".join(block.text for block in blocks if block.type == "text"),
        [block.name for block in blocks if block.type == "tool_use"],
    )


def ask(server, question, *specs, route="chat", stream=0, tool_choice=None, **body):
    body |= {"temperature": 0, "logits_processors": list(specs)}
    send = {"chat": chat, "responses": responses, "messages": messages}[route]
    return send(server, question, bool(stream), body, tool_choice)


def test_the_model_reasons_and_calls_a_tool_by_itself(server):
    assert ask(server, "talk") == Reply(THOUGHT, ANSWER)
    assert ask(server, "call", tool_choice="auto") == Reply(THOUGHT, "", ["weather"])


@everywhere
def test_a_constraint_holds_for_the_answer(server, route, stream):
    assert ask(server, "talk", YES, route=route, stream=stream) == Reply(THOUGHT, "yes")


@pytest.mark.parametrize("stream", [False, True])
def test_so_does_a_guided_field(server, stream):
    reply = chat(server, "talk", stream, {"guided_grammar": 'root ::= "yes"'}, None)
    assert reply == Reply(THOUGHT, "yes")


@everywhere
def test_a_grammar_lets_the_model_call_a_tool(server, route, stream):
    grammar = spec("grammar", grammar=CALL_GRAMMAR)
    reply = ask(server, "call", grammar, route=route, stream=stream, tool_choice="auto")
    assert reply == Reply(THOUGHT, "", ["weather"])


@everywhere
def test_refusals_come_before_a_stream(server, route, stream):
    refusal = (openai.BadRequestError, anthropic.BadRequestError)
    way = {"route": route, "stream": stream}
    with pytest.raises(refusal, match="unterminated subpattern"):
        ask(server, "talk", spec("regex", pattern="("), **way)
    for tool_choice in ("required", "named"):
        with pytest.raises(refusal, match=r"\[1\] \(choice\).*conflicts.*tool_choice"):
            ask(server, "call", HARMLESS, YES, tool_choice=tool_choice, **way)


@everywhere
def test_a_failure_midway_is_named(server, route, stream):
    with pytest.raises(
        (openai.APIError, anthropic.APIError), match=r"\[1\] \(regex\): left no token"
    ):
        ask(
            server, "talk", YES, spec("regex", pattern="no"), route=route, stream=stream
        )


@pytest.mark.parametrize("stream", [False, True])
def test_a_background_response_that_fails_says_so(server, stream):
    body = {"logits_processors": [YES, spec("regex", pattern="no")], "temperature": 0}
    responses = server.client.responses
    begun = responses.create(
        model="tiny", input="talk", background=True, stream=stream, extra_body=body
    )
    if stream:
        with begun:
            begun = next(begun).response
    wait_until(lambda: responses.retrieve(begun.id).status == "failed")


@pytest.mark.parametrize("specs", [[YES], [WORD, HARMLESS, YES]])
def test_deeply_nested_template_arguments(server, specs):
    def chat(depth):
        deep = json.loads("[" * depth + "]" * depth)
        body = {"model": "tiny", "messages": [{"role": "user", "content": "talk"}]}
        body |= {"logits_processors": specs, "chat_template_kwargs": {"unused": deep}}
        return server.http.post("/v1/chat/completions", json=body | {"temperature": 0})

    refused = chat(600)  # Too deep for pickle.
    assert refused.status_code == 400 and "VLLM_MAX_REQUEST_NESTING" in refused.text
    assert chat(63).json()["choices"][0]["message"]["content"] == "yes"


def test_a_token_list_works_with_a_required_tool(server):
    ban = spec("ban_tokens", ids=[5])
    assert ask(server, "call", ban, tool_choice="required").tools == ["weather"]


def test_a_schema_for_each_of_several_sequences(server):
    answer = server.client.chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": "talk"}],
        n=3,
        seed=0,
        temperature=0.1,
        max_tokens=40,
        extra_body={"logits_processors": [spec("json_schema", schema=SCHEMA)]},
    )
    replies = [choice.message for choice in answer.choices]
    assert [reply.reasoning for reply in replies] == [THOUGHT] * 3
    assert [list(json.loads(reply.content)) for reply in replies] == [["hot"]] * 3


PLACES = {
    "core": lambda own: ([own], {}),
    "core, after a user's processor": lambda own: ([HARMLESS, own], {}),
    "core, with another constraint": lambda own: (
        [spec("regex", pattern="(?s).*"), own],
        {},
    ),
    "worker, past a user's processor": lambda own: (
        [spec("regex", pattern="(?s).*"), HARMLESS, own],
        {},
    ),
    "worker, beside structured_outputs": lambda own: (
        [own],
        {"structured_outputs": {"regex": "[\\s\\S]*"}},
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_the_rule_is_the_same_wherever_a_constraint_runs(server, place):
    def reply(question, constraint, **body):
        specs, more = PLACES[place](constraint)
        return ask(server, question, *specs, **more, **body)

    assert reply("talk", YES) == Reply(THOUGHT, "yes")
    # A tool call would end the reasoning, so it must suit the constraint.
    rushed = reply("rush", YES, thinking_token_budget=8)
    assert rushed.content == "yes" and not rushed.tools
    called = reply("rush", spec("grammar", grammar=CALL_GRAMMAR), tool_choice="auto")
    assert called == Reply(THOUGHT, "", ["weather"])

    at_once = spec("choice", choices=["no"], enable_in_reasoning=True)
    if "structured_outputs" not in place:
        assert reply("talk", at_once) == Reply("no", "")
    whole = spec("regex", pattern=r"<think>no<\/think>yes")
    assert reply("talk", whole) == Reply("no", "yes")


@pytest.mark.parametrize("name", ["lm_format_enforcer", "outlines"])
def test_the_other_libraries_follow_the_rule(server, name):
    assert ask(server, "talk", spec(name, regex="yes")) == Reply(THOUGHT, "yes")
    at_once = spec(name, regex="no", enable_in_reasoning=True)
    assert ask(server, "talk", at_once) == Reply("no", "")


@pytest.mark.parametrize("end", ["</think>", f"<[{END_OF_THOUGHT}]>"])
def test_a_grammar_that_names_the_end_token_holds_throughout(server, end):
    grammar = spec("grammar", grammar=f'start: <think> "no" {end} "yes"')
    assert ask(server, "talk", grammar) == Reply("no", "yes")


def test_without_reasoning_or_without_showing_it(server):
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert ask(server, "talk", YES, **off) == Reply("", "yes")
    assert ask(server, "talk", YES, include_reasoning=False) == Reply("", "yes")


def test_completions_are_constrained_from_the_first_token(server):
    answer = server.complete(prompt("talk"), logits_processors=[YES]).json()
    assert answer["choices"][0]["text"] == "yes"


def test_a_token_filter_holds_in_the_reasoning_too(server):
    ban = spec("ban_tokens", ids=ids(THOUGHT)[:1])
    reply = ask(server, "talk", ban, YES, thinking_token_budget=4)
    assert reply.content == "yes" and not reply.reasoning.startswith(THOUGHT)


@pytest.mark.parametrize("route", ["chat", "responses"])
def test_a_thinking_budget_and_a_constraint_both_hold(server, route):
    reply = ask(server, "talk", YES, route=route, thinking_token_budget=1)
    assert ids(reply.reasoning) == ids(THOUGHT)[:1] and reply.content == "yes"


def test_a_users_processor_sees_what_the_budget_forced(server, tmp_path):
    log, (start,) = tmp_path / "events", ids("<think>")
    own = recorder(log, first=start, among=[300, 301], eos_at=6)
    ask(server, "talk", own, thinking_token_budget=2)
    (life,) = lives(log)
    histories = [event["output"] for event in life if event["event"] == "call"]
    output = [start, 300, 300, END_OF_THOUGHT, 300]
    assert histories == [output[:count] for count in range(6)]


@pytest.mark.parametrize("before", [[], [WORD, HARMLESS]])
def test_a_budget_that_a_constraint_cannot_follow(server, before):
    whole = spec("regex", pattern="<think>1234</think>yes")
    with pytest.raises(
        openai.BadRequestError, match=r"\(regex\): it does not allow.*thinking_token"
    ):
        ask(server, "talk", *before, whole, thinking_token_budget=1)
