"""A request's own values, at and past its limits, while another client is streaming."""

import base64
import io
import json

import pytest
import torch

from bystander import streaming_bystander
from costly import nested
from engines import PROMPT, RELEASE, Refusal, engine, generate, greedy, run_together
from routes import BATCH, CHAT, COMPLETIONS, LEAST, SCORING, TOKENS, send
from scenarios import expected
from vllm import SamplingParams


def refused(server, route, fields):
    """The message of a 400 that harms nobody."""
    with streaming_bystander(server):
        status, text = send(server, route, fields)
    assert status == 400, text
    return text


@pytest.mark.once
def test_a_value_nested_too_deeply_leaves_the_engine_alive(padded):
    """Only a worker in another process gets its batches as pickle."""
    with engine(padded, distributed_executor_backend="mp") as llm:
        right = greedy(llm)
        for value, cause in [(nested(600), "nested deeper"), (lambda: 1, "be sent")]:
            params = SamplingParams(extra_args={"key": value}, skip_clone=True)
            with pytest.raises(Refusal, match=cause):
                llm.generate([PROMPT], params)
        assert greedy(llm, extra_args={"key": nested(64)}) == right


@pytest.mark.parametrize("route", LEAST)
def test_nesting(full_server, route):
    for depth in (65, 600):
        text = refused(full_server, route, {"kv_transfer_params": nested(depth)})
        assert "'kv_transfer_params' is nested deeper than 64 levels" in text
    assert send(full_server, route, {"kv_transfer_params": nested(64)})[0] == 200


@pytest.mark.once
def test_nesting_in_other_fields(full_server):
    def tools(depth):
        function = {"name": "f", "parameters": nested(depth)}
        return {"tools": [{"type": "function", "function": function}]}

    def extra_args(depth):
        return {
            "sampling_params": {"extra_args": {"a": nested(depth)}, "max_tokens": 1}
        }

    for route, fields in [
        (CHAT, tools),
        (CHAT, lambda depth: {"chat_template_kwargs": nested(depth)}),
        (TOKENS, extra_args),
    ]:
        assert "VLLM_MAX_REQUEST_NESTING" in refused(full_server, route, fields(600))
        assert send(full_server, route, fields(64))[0] == 200


@pytest.mark.once
@pytest.mark.parametrize("more", [{}, {"stream": True}, {"use_beam_search": True}])
def test_sequences_in_all(full_server, more):
    body = {"model": "tiny", "n": 16384, "prompt": [[1]] * 1024} | more
    with streaming_bystander(full_server):
        answer = full_server.http.post(COMPLETIONS, json=body)
    assert answer.status_code == 400
    assert "16,777,216 sequences" in answer.text and "limit is 65,536" in answer.text


@pytest.mark.once
def test_stop_ids_are_copied_too(full_server):
    fields = {"n": 16384, "prompt": [[300]] * 4, "stop_token_ids": list(range(1000))}
    text = refused(full_server, COMPLETIONS, fields)
    # From 0.35.0 on, upstream's limit on their number comes first.
    assert ("COPIED_MIB" if RELEASE == "0.34.0" else "128") in text


@pytest.mark.once
def test_items_to_score_are_sequences(full_server):
    assert "65,537 sequences" in refused(full_server, SCORING, {"items": [[1]] * 65537})
    fields = {"query": [300] * 10**5, "items": [[1]] * 10**4}
    assert "VLLM_MAX_REQUEST_COPIED_MIB" in refused(full_server, SCORING, fields)


@pytest.mark.once
@pytest.mark.parametrize(
    "fields",
    [
        {"vllm_xargs": {"a": "x" * 10**6}},
        {"stop": "x" * 10**6},
        {"request_id": "x" * 10**6},
        {"structured_outputs": {"regex": "x" * 10**6}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_large_value_times_many_sequences(full_server, fields):
    text = refused(full_server, COMPLETIONS, fields | {"n": 16384})
    assert "the limit is 2,048" in text


@pytest.mark.once
def test_the_widest_request_starts_and_can_be_left(full_server):
    fields = {"n": 16384, "prompt": [PROMPT] * 4, "stream": True, "max_tokens": 1}
    with streaming_bystander(full_server):
        assert send(full_server, COMPLETIONS, fields, patience=120)[0] == "disconnected"
    full_server.wait_until_idle()


@pytest.mark.once
def test_a_huge_bad_word(full_server):
    text = refused(full_server, COMPLETIONS, {"bad_words": ["ba da " * 400_000]})
    assert "the limit is 1024 tokens" in text and len(text) < 1000


@pytest.mark.once
@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
@pytest.mark.parametrize(
    "constraint",
    [
        {"structured_outputs": {"choice": ["a"]}},
        {"response_format": {"type": "json_object"}},
    ],
)
def test_beam_search_with_a_constraint(full_server, route, constraint):
    beams = {"use_beam_search": True, "n": 2}
    assert "Beam search would ignore" in refused(full_server, route, beams | constraint)
    assert send(full_server, route, beams)[0] == 200


@pytest.mark.once
def test_beam_search_with_tools(full_server):
    function = {"name": "f", "parameters": {"type": "object"}, "strict": True}
    fields = {"tools": [{"type": "function", "function": function}]}
    fields |= {"use_beam_search": True, "n": 2}
    assert send(full_server, CHAT, fields)[0] == 200
    required = fields | {"tool_choice": "required"}
    assert "Beam search would ignore" in refused(full_server, CHAT, required)


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        (COMPLETIONS, {"vllm_xargs": {"kv_transfer_params": "x"}}, "must be an object"),
        (CHAT, {"vllm_xargs": {"ec_transfer_params": 1}}, "must be an object"),
        (COMPLETIONS, {"request_id": "\ud800", "n": 2}, "valid Unicode"),
        (BATCH, {"request_id": "\ud800"}, "valid Unicode"),
        (TOKENS, {"sampling_params": {"trace_decode_token_ids": []}}, "non-empty"),
        (CHAT, {"structured_outputs": {"grammar": "root ::= root"}}, "left no token"),
    ],
)
def test_what_had_no_cause(full_server, route, fields, cause):
    assert cause in refused(full_server, route, fields)


WRONG_EMBEDS = {
    "narrow": (torch.zeros(3, 64), "128"),
    "nan": (torch.zeros(3, 128).index_fill(1, torch.tensor(5), torch.nan), "finite"),
    "infinite": (torch.full((3, 128), 1e300, dtype=torch.float64), "finite"),
}


@pytest.mark.gpu_runner
@pytest.mark.parametrize("case", WRONG_EMBEDS)
def test_wrong_prompt_embeds(full_server, case):
    def fields(embeds):
        torch.save(embeds, file := io.BytesIO())
        encoded = base64.b64encode(file.getvalue()).decode()
        return {"prompt": None, "prompt_embeds": encoded}

    embeds, cause = WRONG_EMBEDS[case]
    assert cause in refused(full_server, COMPLETIONS, fields(embeds))
    status, text = send(full_server, COMPLETIONS, fields(torch.ones(3, 128)))
    assert status == 200 and json.loads(text)["usage"]["prompt_tokens"] == 3


@pytest.mark.gpu_runner
def test_wrong_prompt_embeds_in_python(padded):
    with engine(padded, enable_prompt_embeds=True) as llm:
        for embeds, cause in WRONG_EMBEDS.values():
            with pytest.raises(Refusal, match=cause):
                generate(llm, {"prompt_embeds": embeds})
        with pytest.raises(Refusal, match="empty"):
            generate(llm, {"prompt_embeds": torch.zeros(0, 128)})
        largest = {"prompt_embeds": torch.full((3, 128), 3e38)}
        _, (bystander,) = run_together(llm, (largest, {}), (PROMPT, {}))
        assert list(bystander.token_ids) == expected()
