import json
import re
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import openai
import pytest
from fastapi import UploadFile

from costly import endless_for_llguidance
from engines import PROMPT, V1, Refusal, wait_until
from processors import (
    FAULTY,
    all_released,
    assert_one_call_per_token,
    faulty,
    recorder,
    spec,
)
from scenarios import REFERENCE

MESSAGES = [{"role": "user", "content": "bada"}]
WAYS = [(chat, stream) for chat in (False, True) for stream in (False, True)]


def create(server, processors, chat=False, stream=False, extra=None, **options):
    options |= {"model": "tiny", "max_tokens": options.get("max_tokens", 12)}
    options["extra_body"] = {"logits_processors": processors} | (extra or {})
    if chat:
        return server.client.chat.completions.create(
            messages=MESSAGES, stream=stream, **options
        )
    return server.client.completions.create(prompt=PROMPT, stream=stream, **options)


def text(server, processors, chat=False, stream=False):
    answer = create(server, processors, chat, stream)
    choices = [part.choices[0] for part in (answer if stream else [answer])]
    if not chat:
        return "".join(choice.text for choice in choices)
    return "".join((c.delta if stream else c.message).content or "" for c in choices)


@pytest.mark.parametrize(("chat", "stream"), WAYS)
def test_a_constraint(server, chat, stream):
    pattern = r"é\d{2}-[ab]"
    assert re.fullmatch(
        pattern, text(server, [spec("regex", pattern=pattern)], chat, stream)
    )


@pytest.mark.parametrize(("chat", "stream"), WAYS)
def test_bad_input_is_a_400(server, chat, stream):
    for processors, message in [
        ([spec("nope")], "Known names: .*regex"),
        ([spec("os:system", command="true")], "not allowed here"),
        ([spec("regex", pattern="(")], "unterminated subpattern"),
        ([{"qualname": "a.b"}], "name"),
        ([{"name": "regex", "arguments": {}}], "arguments"),
        (["gASVCgAAAAAAAAA="], "logits_processors"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            create(server, processors, chat, stream)


@pytest.mark.parametrize(("chat", "stream"), WAYS)
def test_a_failing_processor_is_named(server, chat, stream):
    with pytest.raises(
        openai.APIError, match=f"{FAULTY}.*ZeroDivisionError"
    ) as failure:
        text(server, [faulty("raise")], chat, stream)
    assert int(failure.value.code) == 400


@pytest.mark.v1
def test_guarantees(server, tmp_path):
    log = tmp_path / "events"
    answer = create(
        server, [recorder(log)], n=3, max_tokens=4, extra={"return_token_ids": True}
    )
    sequences = [(PROMPT, choice.token_ids) for choice in answer.choices]
    assert_one_call_per_token(log, sequences, REFERENCE)
    wait_until(lambda: all_released(log))


def test_a_disconnect_releases(server, tmp_path):
    log = tmp_path / "events"
    with create(server, [recorder(log)], stream=True, max_tokens=250) as stream:
        next(stream)
    wait_until(lambda: all_released(log))


def test_others_go_on_while_a_costly_constraint_is_tried(server):
    costly = spec("json_schema", schema=endless_for_llguidance())
    with ThreadPoolExecutor() as pool:
        refusal, served = pool.submit(create, server, [costly]), 0
        while not refusal.done():
            processors = [spec("regex", pattern=f"{served}")]
            create(server, processors, max_tokens=1)
            served += not refusal.done()
    assert "too costly" in str(refusal.exception()) and served > 1


@pytest.mark.v1
def test_an_unknown_field_beside_them_is_ignored(server):
    answer = create(server, [spec("choice", choices=["bada"])], extra={"keys": [1]})
    assert answer.choices[0].text == "bada"


def test_where_they_would_be_ignored_is_a_400(server):
    ban = [spec("ban_tokens", ids=[5])]
    with pytest.raises(openai.BadRequestError, match="not supported with beam search"):
        create(server, ban, n=2, temperature=0, extra={"use_beam_search": True})
    if not V1:
        return
    from vllm.entrypoints.speech_to_text.transcription import protocol

    with pytest.raises(Refusal, match="not supported on this route"):
        protocol.TranscriptionRequest(file=UploadFile(BytesIO()), logits_processors=ban)


@pytest.mark.v1
def test_batch_chat(server):
    allow = [spec("allow_tokens", ids=[500])]
    body = {"model": "tiny", "messages": [MESSAGES], "max_tokens": 2}
    forced, free = (
        server.http.post("/v1/chat/completions/batch", json=body | more).json()
        for more in ({"logits_processors": allow}, {"temperature": 0})
    )
    word = server.http.post("/detokenize", json={"tokens": [500, 500]}).json()["prompt"]
    assert forced["choices"][0]["message"]["content"].strip() == word.strip()
    assert free["choices"][0]["message"]["content"].strip() != word.strip()


@pytest.mark.v1
def test_the_messages_route(server):
    body = {"model": "tiny", "messages": MESSAGES, "max_tokens": 8}
    body["logits_processors"] = [spec("choice", choices=["yes"])]
    answer = server.http.post("/v1/messages", json=body).json()
    assert answer["content"][0]["text"] == "yes"


def test_a_grammar(server):
    grammar = spec("grammar", grammar='start: "(" ("a" | "b") ")"')
    assert text(server, [grammar]) in ("(a)", "(b)")


def test_the_openapi_schema(server):
    schemas = server.http.get("/openapi.json").json()["components"]["schemas"]
    for name in ("CompletionRequest", "ChatCompletionRequest"):
        assert "LogitsSpec" in json.dumps(
            schemas[name]["properties"]["logits_processors"]
        )
    assert set(schemas["LogitsSpec"]["properties"]) == {"name", "args"}
