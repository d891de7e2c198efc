"""Samplers' body fields, and users' factories, through the openai client."""

import openai
import pytest

from processors import SCANNER, spec
from test_logits_specs_http import WAYS, create

FEW = spec("allow_tokens", ids=list(range(300, 316)))
FIELDS = {
    "dry": (
        {"dry_multiplier": 9, "dry_allowed_length": 0, "dry_penalty_last_n": -1},
        {"multiplier": 9, "allowed_length": 0},
    ),
    "xtc": (
        {"xtc_probability": 1, "xtc_threshold": 0.01},
        {"probability": 1, "threshold": 0.01},
    ),
    "top_n_sigma": ({"top_n_sigma": 0.01}, {"n": 0.01}),
    "typical": ({"typical_p": 0.01}, {"p": 0.01}),
    "no_repeat_ngram": (
        {"no_repeat_ngram_size": 1},
        {"size": 1, "include_prompt": True},
    ),
}
OFF = {"dry_multiplier": 0, "dry_base": 1.75, "dry_sequence_breakers": ["\n"]}
OFF |= {"xtc_probability": 0, "xtc_threshold": 0.1, "top_n_sigma": -1, "typical_p": 1}


def text(server, processors, chat=False, stream=False, extra=None):
    options = {"seed": 1, "temperature": 2, "max_tokens": 8}
    answer = create(server, processors, chat, stream, extra, **options)
    choices = [part.choices[0] for part in (answer if stream else [answer])]
    if not chat:
        return "".join(choice.text for choice in choices)
    return "".join((c.delta if stream else c.message).content or "" for c in choices)


@pytest.mark.parametrize("chat", [False, True])
def test_each_field_acts_as_its_spec_streamed_too(server, chat):
    plain = text(server, [FEW], chat)
    assert text(server, [FEW], chat, extra=OFF) == plain
    for name, (fields, args) in FIELDS.items():
        right = text(server, [FEW, spec(name, **args)], chat)
        for stream in False, True:
            assert text(server, [FEW], chat, stream, OFF | fields) == right != plain, (
                name
            )


@pytest.mark.once
@pytest.mark.parametrize(("chat", "stream"), WAYS)
def test_a_value_out_of_range_is_a_400(server, chat, stream):
    for fields, message in [
        ({"xtc_probability": 2}, "xtc_probability must be a number from 0 to 1, got 2"),
        (
            {"dry_multiplier": 1, "dry_base": 0},
            "dry_base must be a number of at least 1",
        ),
        ({"no_repeat_ngram_size": "3"}, "must be an integer of at least 0"),
        (
            {"typical_p": 0.5, "use_beam_search": True},
            "typical_p is not supported with",
        ),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            create(server, None, chat, stream, fields)


@pytest.mark.once
def test_a_sampler_that_is_off_is_never_refused(server):
    plain = text(server, [FEW])
    for fields in [
        {"typical_p": "1.0", "dry_multiplier": "0", "no_repeat_ngram_size": "0"},
        {"typical_p": "", "dry_multiplier": False, "top_n_sigma": "-1"},
        {"dry_multiplier": -1, "dry_penalty_last_n": 0},
        {"xtc_probability": 2, "xtc_threshold": 2},
    ]:
        assert text(server, [FEW], extra=fields) == plain, fields


@pytest.mark.once
def test_breakers_may_be_text_without_brackets():
    from vllm.logits_specs.sampler_fields import with_sampler_specs

    for given, meant in [(r'"\n", "\""', ["\n", '"']), (' ["["]', ["["]), ("", [])]:
        body = with_sampler_specs({"dry_multiplier": 1, "dry_sequence_breakers": given})
        assert body["logits_processors"][0]["args"]["sequence_breakers"] == meant


@pytest.mark.v1
@pytest.mark.once
@pytest.mark.parametrize("route", ["responses", "messages", "chat/completions/batch"])
def test_the_other_routes_take_the_fields(server, route):
    messages = [{"role": "user", "content": "bada"}]
    body = {
        "responses": {"input": "bada", "max_output_tokens": 4},
        "messages": {"messages": messages, "max_tokens": 4},
    }.get(route, {"messages": [messages], "max_tokens": 4})
    before = server.metric("logits_processor_requests_total", name="xtc")
    body |= {"model": "tiny", "xtc_probability": 0.5}
    assert server.http.post(f"/v1/{route}", json=body).status_code == 200
    assert server.metric("logits_processor_requests_total", name="xtc") == before + 1
    refused = server.http.post(f"/v1/{route}", json=body | {"xtc_threshold": -1})
    assert refused.status_code == 400 and "from 0 to 1" in refused.text


@pytest.mark.once
def test_a_factory_refuses_and_prepares_in_the_front_end(server, tmp_path):
    log = tmp_path / "scans"
    with pytest.raises(openai.BadRequestError, match="letter must be one character"):
        create(server, [spec(SCANNER, letter="ab", log=str(log))], stream=True)
    scanner = [spec(SCANNER, letter="a", log=str(log))]
    assert text(server, scanner) == text(server, scanner, stream=True)
    assert text(server, scanner).count("a") >= 8
    assert log.read_text().split() == [str(server.process.pid)]
