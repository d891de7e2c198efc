# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The `regex`, `json_schema`, `grammar` and `choice` specs.

Outputs are judged by `regex`, `jsonschema` and `lark`, not by the code under test.
"""

import json

import jsonschema
import lark
import pytest
import regex as re
from pydantic import BaseModel
from transformers import AutoTokenizer

from vllm import SamplingParams
from vllm.logits_specs import LogitsSpec, LogitsSpecError
from vllm.logits_specs.testing import ProcessorTester
from vllm.sampling_params import StructuredOutputsParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUMS = 'start: atom ("+" atom)~0..2\natom: /[0-9]/ | "(" /[0-9]/ "*" /[0-9]/ ")"'
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Zürich", "東京"]},
        "floor": {"type": "integer", "minimum": 1, "maximum": 9, "not": {"const": 4}},
    },
    "required": ["city", "floor"],
    "additionalProperties": False,
}

pytestmark = pytest.mark.skip_global_cleanup


class Answer(BaseModel):
    is_open: bool


def regex(pattern):
    return LogitsSpec("regex", {"pattern": pattern})


def schema(value):
    return LogitsSpec("json_schema", {"schema": value})


def grammar(text):
    return LogitsSpec("grammar", {"grammar": text})


@pytest.fixture(scope="module")
def llm(vllm_runner):
    with vllm_runner(
        MODEL,
        dtype="float32",
        enforce_eager=True,
        max_model_len=128,
        kv_cache_memory_bytes=64 << 20,
    ) as runner:
        yield runner.llm


@pytest.fixture(scope="module")
def tester():
    return ProcessorTester(AutoTokenizer.from_pretrained(MODEL))


def texts(llm, *specs, **options):
    params = SamplingParams(
        logits_processors=list(specs), n=4, seed=0, max_tokens=100, **options
    )
    outputs = llm.generate("Answer:", params)[0].outputs
    assert [output.finish_reason for output in outputs] == ["stop"] * 4
    return [output.text for output in outputs]


@pytest.mark.parametrize(
    ("spec", "accepts"),
    [
        (regex(r"\d{3}-(é|日本)"), re.compile(r"[0-9]{3}-(é|日本)").fullmatch),
        (LogitsSpec("choice", {"choices": ["oui", "はい"]}), ["oui", "はい"].count),
        (grammar(SUMS), lark.Lark(SUMS).parse),
        (grammar('root ::= "x" [0-9] [0-9]?'), re.compile("x[0-9]{1,2}").fullmatch),
        (schema(Answer), Answer.model_validate_json),
    ],
    ids=["regex", "choice", "lark", "gbnf", "pydantic"],
)
def test_the_output_is_in_the_language(llm, spec, accepts):
    found = texts(llm, spec)
    assert all(map(accepts, found)), found


def test_the_output_is_valid_for_the_schema(llm):
    for text in texts(llm, schema(SCHEMA)):
        jsonschema.validate(json.loads(text), SCHEMA)


def test_a_constraint_holds_beside_others(llm):
    digit = regex("[3-9]")
    low = StructuredOutputsParams(regex="[0-3]")
    assert set(texts(llm, digit, regex("[0-3]"))) == {"3"}
    assert set(texts(llm, digit, structured_outputs=low)) == {"3"}
    ids = llm.get_tokenizer().convert_tokens_to_ids(list("345678"))
    assert set(texts(llm, LogitsSpec("ban_tokens", {"ids": ids}), digit)) == {"9"}


def test_a_conflict_ends_only_its_request(llm):
    only_a = llm.get_tokenizer().convert_tokens_to_ids(["a"])
    conflict = SamplingParams(logits_processors=[regex("7")], allowed_token_ids=only_a)
    sound = SamplingParams(logits_processors=[regex("7")])
    failed, served = llm.generate(["Answer:"] * 2, [conflict, sound])
    assert failed.outputs[0].finish_reason == "error"
    assert "logits_processors[0] (regex)" in failed.outputs[0].stop_reason
    assert served.outputs[0].text == "7"


@pytest.mark.parametrize(
    ("spec", "place"),
    [
        (regex("[a-"), "position 0"),
        (regex(r"(a)\1"), "back-reference"),
        (grammar("start: missing"), "missing"),
        (schema({"items": {"$ref": "other.json"}}), r"\$\.items"),
        (schema({"uniqueItems": True, "contains": {}}), r"\$\.uniqueItems"),
    ],
)
def test_what_cannot_be_enforced_is_refused(llm, spec, place):
    with pytest.raises(LogitsSpecError, match=place):
        texts(llm, spec)


@pytest.mark.parametrize(
    "value",
    [
        {
            "oneOf": [
                {"minimum": 3, "type": "integer"},
                {"maximum": 5, "type": "integer"},
            ]
        },
        {"not": {"enum": [1, "a"]}},
        {"if": {"type": "string"}, "then": {"minLength": 2}, "else": {"const": 4}},
        {"type": "array", "contains": {"const": 1}},
        # Keys come in the order of `properties`.
        {"properties": {"a": {}, "b": {}}, "dependentRequired": {"a": ["b"]}},
        {"type": "array", "items": {"anyOf": [{"const": 1}, {"$ref": "#"}]}},
    ],
    ids=json.dumps,
)
def test_a_schema_means_what_it_does_to_jsonschema(tester, value):
    validator = jsonschema.Draft202012Validator(value)
    instances = [1, 4, 7, "a", "ab", None, [], [1], [2, 1], [[1]], {}, {"a": 1}]
    for instance in [*instances, {"b": 1}, {"a": 1, "b": 2}]:
        allowed = tester.allows([schema(value)], json.dumps(instance))
        assert allowed == validator.is_valid(instance), instance


@pytest.mark.parametrize(
    "pattern", [r"^a+b?$", r"(?i)ab", r"(?!ab)[a-c]{2}", r"\w\s\w"]
)
def test_a_regex_means_what_it_does_to_python(tester, pattern):
    for text in ["", "a", "ab", "AB", "aab", "ac", "a b", "é 1"]:
        expected = re.fullmatch(pattern, text) is not None
        assert tester.allows([regex(pattern)], text) == expected, text


def test_free_text_may_end_in_a_delimiter(tester):
    note = grammar('start: /.+/ "</note>"')
    assert tester.allows([note], "a < b</note>")
    assert not tester.allows([note], "a < b")
