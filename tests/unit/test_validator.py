"""Validating the answer of a backend that may not enforce all of its schema."""

import json

import pytest

from vllm.constraints.admission import admission_for
from vllm.constraints.compile.libraries.validator import AnswerJob
from vllm.constraints.trials.lanes import TooCostly
from vllm.constraints.waiting import run_check
from vllm.limits.settings import GRAMMAR_SECONDS


@pytest.fixture(scope="module")
def validate(registry):
    trials = admission_for(registry.vocabulary, "tiny")

    def answer(schema, *texts):
        job = AnswerJob(json.dumps(schema), texts)
        return run_check(trials.answer_to(job, GRAMMAR_SECONDS, None))

    return answer


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "fault"),
    [
        (
            {"items": {"multipleOf": 0.01}},
            "[0.07]",
            "[1, 0.075]",
            "$[1] fails multipleOf",
        ),
        ({"type": "integer"}, "1.0", "1.5", "$ fails type"),
        ({"type": "string", "nullable": True}, "null", "1", "$ fails type"),
        ({"format": "date"}, '"2024-02-29"', '"2023-02-29"', "$ fails format"),
        ({"type": "string"}, '"\\t"', '"\t"', "it is not sound JSON"),
        ({}, '{"a": {"b": 1}}', '{"a": {"b": 1, "b": 1}}', "'b' comes twice"),
        (
            {"format": "date-time"},
            '"2024-02-29T00:00:00Z"',
            '"2024-02-30T00:00:00Z"',
            "$ fails format",
        ),
        ({"pattern": "(?<js>.)", "maxLength": 1}, '"a"', '"ab"', "$ fails maxLength"),
        ({"properties": {"a": False}}, "{}", '{"a": 1}', "a schema of false"),
    ],
)
def test_it_names_the_place_and_the_keyword(validate, schema, valid, invalid, fault):
    passed = validate(schema, valid)
    assert not passed.result and passed.error is None
    assert fault in validate(schema, invalid).result.decode()


def test_it_reads_no_other_document(validate, tmp_path):
    (other := tmp_path / "other.json").write_text('{"type": "null"}')
    answer = validate({"$ref": other.as_uri()}, "1")
    assert not answer.result and answer.error is None


def test_an_endless_match_is_stopped(validate, monkeypatch):
    monkeypatch.setenv(GRAMMAR_SECONDS.variable, "0.3")
    with pytest.raises(TooCostly):
        validate({"pattern": "^(a+)+$"}, f'"{"a" * 60}b"')
