"""What upstream's `structured_outputs` may cost, while another client is streaming."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from bystander import streaming_bystander
from costly import (
    AMBIGUOUS_EBNF,
    endless_for_llguidance,
    endless_for_xgrammar,
    ref_chain,
    words,
)
from engines import PROMPT, engine, engine_config, generate, serve, wait_until
from routes import (
    BATCH,
    CHAT,
    COMPLETIONS,
    LEAST,
    TOKENS,
    WITH_SCHEMAS,
    send,
    with_schema,
)
from vllm import SamplingParams
from vllm.constraints.v1.frontend.grammar_checks import RequestChecks
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams
from vllm.tokenizers import cached_tokenizer_from_config

RENDER = "/v1/chat/completions/render"
TOO_SLOW = "get 4 s of processor time"
OWN = {"source": "structured_outputs"}
ONLY_FOR_OUTLINES = {"type": "object", "patternProperties": {"a": {}, "b": {}}}
ONLY_FOR_OUTLINES |= {"x-guidance": {"lenient": True}}  # `exact` leaves that to others.


def structured(**constraint):
    return {"structured_outputs": constraint}


def tool(schema, strict=False):
    function = {"name": "f", "parameters": schema, "strict": strict}
    return {"tools": [{"type": "function", "function": function}]}


def tag(schema):
    structure = {"begin": "<f>", "schema": schema, "end": "</f>"}
    return {"type": "structural_tag", "structures": [structure], "triggers": ["<f"]}


def text_for(server, **constraint):
    answer = server.complete(max_tokens=20, **structured(**constraint))
    return answer.json()["choices"][0]["text"]


def beside_others(server, route, fields):
    """Its status and text. A stream and a new grammar are served while it waits."""
    queries = server.metric("constraint_cache_queries_total", **OWN)
    with streaming_bystander(server) as bystander, ThreadPoolExecutor() as pool:
        pending = pool.submit(send, server, route, fields)
        wait_until(
            lambda: server.metric("constraint_cache_queries_total", **OWN) > queries
        )
        assert text_for(server, regex=f"a{queries:.0f}") == f"a{queries:.0f}"
        assert bystander.is_served_before(pending)
        return pending.result()


@pytest.mark.once
@pytest.mark.parametrize(
    "fields",
    [
        with_schema(CHAT, endless_for_xgrammar()),
        structured(json=ONLY_FOR_OUTLINES),
        structured(
            json=endless_for_llguidance()
            | {"items": {"multipleOf": 2, "type": "integer"}}
        ),
        {"response_format": tag(endless_for_xgrammar())},
        tool(endless_for_xgrammar(1), strict=True) | {"tool_choice": "required"},
        tool({"type": "object"}, strict=True)
        | with_schema(CHAT, endless_for_xgrammar(2)),
    ],
    ids=[
        "schema",
        "outlines",
        "guidance",
        "tag",
        "tool",
        "format beside a tool",
    ],
)
def test_a_costly_one_is_stopped(full_server, fields):
    status, text = beside_others(full_server, CHAT, fields)
    assert status == 400 and "too costly to compile" in text and "raise VLLM_" in text


@pytest.mark.once
@pytest.mark.parametrize("route", WITH_SCHEMAS)
def test_on_every_route_and_before_a_stream_begins(full_server, route):
    stream = {"stream": "batch" not in route}
    for schema, cause in [
        (ref_chain(5000), "costly"),
        (endless_for_xgrammar(), TOO_SLOW),
    ]:
        with streaming_bystander(full_server):
            status, text = send(full_server, route, with_schema(route, schema) | stream)
        assert status == 400 and cause in text and not text.startswith("data:")
    assert send(full_server, route, with_schema(route, ref_chain(5)) | stream)[0] == 200


@pytest.mark.once
def test_a_new_server_has_its_helper_before_any_request(padded, tmp_path):
    with serve(padded, tmp_path / "log") as server:
        # The trial process, and for exact and xgrammar a child with its watcher.
        wait_until(lambda: len(server.trial_processes()) == 5)
        helpers = set(server.trial_processes())
        assert text_for(server, regex="a") == "a"
        assert helpers <= set(server.trial_processes())
    assert not psutil.wait_procs(helpers, timeout=10)[1]


@pytest.mark.once
def test_it_is_stopped_when_its_client_leaves(full_server):
    def busy():
        return [p for p in full_server.trial_processes() if p.status() == "running"]

    assert text_for(full_server, regex="a") == "a"
    seconds = full_server.metric("constraint_compile_seconds_sum", **OWN)
    fields = structured(json=endless_for_xgrammar(3))
    with streaming_bystander(full_server), ThreadPoolExecutor() as pool:
        left = pool.submit(send, full_server, COMPLETIONS, fields, patience=1)
        wait_until(busy)
        assert left.result()[0] == "disconnected"
        wait_until(lambda: not busy())
    # A trial that ran to the limit would have been counted.
    assert full_server.metric("constraint_compile_seconds_sum", **OWN) < seconds + 4


@pytest.mark.once
def test_a_slow_one_is_served_and_holds_up_nobody(full_server):
    choices = words(2500)
    fields = structured(choice=choices) | {"n": 40, "max_tokens": 12}
    with streaming_bystander(full_server):
        status, text = send(full_server, COMPLETIONS, fields)
    assert status == 200, text
    assert {each["text"] for each in json.loads(text)["choices"]} <= set(choices)


EVEN = {"type": "integer", "multipleOf": 2, "minimum": 11, "maximum": 15}
"""xgrammar lacks `multipleOf`, so it goes to guidance."""
SECOND_BACKEND = pytest.mark.since("0.35.0")


@pytest.mark.once
def test_each_sequence_has_its_own_state_on_guidance(padded):
    """In an engine of its own, as one of 0.34.0 serves only one backend."""
    with engine(padded, structured_outputs_config={"backend": "guidance"}) as llm:
        only = StructuredOutputsParams(json=EVEN)
        outputs = generate(llm, structured_outputs=only, n=16, seed=0, ignore_eos=False)
    assert {output.text.strip() for output in outputs} == {"12", "14"}


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": [12, 14]},
        pytest.param(EVEN, marks=SECOND_BACKEND),
    ],
    ids=["xgrammar", "guidance"],
)
def test_each_sequence_has_its_own_state(full_server, schema):
    answer = full_server.complete(
        n=8, prompt=[PROMPT] * 2, seed=0, max_tokens=8, **structured(json=schema)
    )
    assert {each["text"].strip() for each in answer.json()["choices"]} == {"12", "14"}


def test_an_ambiguous_grammar_has_a_budget_for_its_masks(full_server):
    fields = structured(grammar=AMBIGUOUS_EBNF) | {"logit_bias": {"2": -100}}
    with streaming_bystander(full_server):
        status, text = send(
            full_server, COMPLETIONS, fields | {"n": 4, "max_tokens": 250}
        )
    assert status == 400 and "masks took over 0.5 s" in text


@pytest.mark.once
def test_a_wrong_structural_tag_is_refused_as_on_stock(full_server):
    wrong = {"type": "structural_tag", "format": {"type": "nothing"}}
    for name, value in [
        ("response_format", wrong),
        ("structured_outputs", {"structural_tag": json.dumps(wrong)}),
    ]:
        status, text = send(full_server, CHAT, {name: value, "stream": True})
        assert status == 400 and f"Invalid {name} structural_tag" in text
        assert send(full_server, RENDER, LEAST[CHAT] | {name: value}) == (status, text)
        assert send(full_server, BATCH, {name: value}) == (status, text)
    assert send(full_server, CHAT, {"response_format": tag({"type": "null"})})[0] == 200


@pytest.mark.once
def test_a_wrong_structural_tag_is_refused_on_the_callers_own_loop():
    async def build(response_format):
        messages = [{"role": "user", "content": "Hello"}]
        return ChatCompletionRequest(messages=messages, response_format=response_format)

    assert asyncio.run(build(tag({"type": "null"})))
    with pytest.raises(VLLMValidationError, match="Invalid response_format"):
        asyncio.run(build({"type": "structural_tag", "format": {"type": "nothing"}}))


@pytest.mark.once
@pytest.mark.parametrize(
    ("pattern", "kind"),
    [("ab", "structural_tag"), pytest.param(r"\p{L}+", "regex", marks=SECOND_BACKEND)],
)
def test_a_format_beside_tools_joins_their_tag_if_xgrammar_parses_it(
    full_server, pattern, kind
):
    fields = tool({"type": "object"}, strict=True) | structured(regex=pattern)
    rendered = json.loads(send(full_server, RENDER, LEAST[CHAT] | fields)[1])
    assert rendered["sampling_params"]["structured_outputs"][kind]
    assert send(full_server, TOKENS, rendered)[0] == 200
    assert send(full_server, CHAT, fields)[0] == 200


@pytest.mark.once
def test_a_tag_that_crashes_the_parser_is_refused_when_rendering(full_server):
    fields = LEAST[CHAT] | {"response_format": tag(ref_chain(5000))}
    with streaming_bystander(full_server):
        status, text = send(full_server, RENDER, fields)
    assert status == 400 and "too costly" in text


CONSTRAINTS = [
    {"json": {"type": "object", "properties": {"a": {"type": "string"}}}},
    {"json": '{"type": "integer", "multipleOf": 3}'},
    {"json": {"type": "integer", "multipleOf": 3, "patternProperties": {}}},
    {"json": {"type": "null", "examples": [{"type": "string", "format": {}}]}},
    {"json": {"type": "nothing"}},
    {"json": ""},
    {"json": "{"},
    {"json_object": True},
    {"regex": "[a-z]+"},
    {"regex": r"\bword"},
    {"regex": "("},
    {"regex": "a\0"},
    {"choice": ["a", 'b"']},
    {"choice": []},
    {"grammar": 'root ::= "a" | "b"'},
    {"grammar": 'start: "a" | "b"'},
    {"grammar": "?"},
    {"structural_tag": json.dumps(tag({"type": "null"}))},
    {"structural_tag": "{}"},
]


@pytest.mark.once
@pytest.mark.parametrize("backend", ["auto", "xgrammar", "guidance", "outlines"])
def test_the_verdict_is_upstreams_and_its_backend_was_tried(padded, backend):
    config = engine_config(padded, structured_outputs_config={"backend": backend})
    tokenizer = cached_tokenizer_from_config(config.model_config)
    checks = RequestChecks(config, tokenizer)

    def upstreams(given):
        SamplingParams(structured_outputs=given).verify(
            config.model_config, None, config.structured_outputs_config, tokenizer
        )
        return given

    def ours_for(given):
        return checks.admit(SamplingParams(structured_outputs=given)).structured_outputs

    def verdict(check, constraint):
        try:
            return check(StructuredOutputsParams(**constraint))._backend
        except VLLMValidationError as e:
            return type(e)

    tried, answer_to = [], checks._trials.answer_to
    checks._trials.answer_to = lambda job, *rest: (
        tried.append(getattr(job, "backend", job.library)) or answer_to(job, *rest)
    )
    for constraint in CONSTRAINTS:
        tried.clear()
        ours = verdict(ours_for, constraint)
        assert ours == verdict(upstreams, constraint), constraint
        assert ours is VLLMValidationError or ours in tried, constraint
