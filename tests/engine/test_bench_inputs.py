"""The benchmarks' own checks of an output. They need packages that vLLM brings."""

import json
from pathlib import Path

import pytest


@pytest.mark.once
def test_only_the_start_of_an_instance_counts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts" / "inside")
    from bench_inputs import INSTANCE, SCHEMA, starts_an_instance

    for text in (json.dumps(INSTANCE), json.dumps(INSTANCE, indent=2)):
        assert all(starts_an_instance(text[: n + 1], SCHEMA) for n in range(len(text)))
    wrong = ['Sure: {"name"', '{"nome"', '{"name": 3', '{"name": "", "age": t']
    for text in ("", " \n\n", *wrong):
        assert not starts_an_instance(text, SCHEMA)


@pytest.mark.once
@pytest.mark.parametrize(
    ("valid", "data", "returned", "verdict"),
    [
        (False, {"a": 5}, ['{"a": "5"}'], "coerced"),
        (False, {"a": 5}, ['{"a": 5}'], "allowed"),
        (False, {"a": 555}, ['{"a": "555"}'], "allowed"),
        (False, {"a": "5", "b": 5}, ['{"a": "5", "b": "5"}'], "allowed"),
        (True, {"a": "5"}, ['{"a": "5"}'], "allowed"),
        (True, {"a": "5\n"}, ['{"a": "5"}'], "allowed"),
        (True, {"a": "5"}, ['{"a": 5}'], "garbled"),
        (True, {"a": "5"}, [], "garbled"),
    ],
)
def test_what_the_parser_returns_counts(monkeypatch, valid, data, returned, verdict):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts" / "inside")
    from written_calls import verdict_on_parsed

    schema = {"properties": {"a": {"type": "string", "maxLength": 2}}}
    test = {"valid": valid, "data": data}
    assert verdict_on_parsed(schema, test, returned) == verdict
