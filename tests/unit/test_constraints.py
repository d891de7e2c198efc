"""The constraints on llguidance: compiling, and the text that they allow."""

import json
import re

import pytest

from tiny import SIZE, Tokenizer, sample, spec
from vllm.constraints.compile.cache import MAX_COMPILED
from vllm.constraints.compile.compiler import compiler_for
from vllm.grammars.constraint import Constraint
from vllm.logits_specs import Vocabulary


@pytest.mark.parametrize("pattern", [r"\d{3}-\d{4}", "(café|日本語|🙂) [a-z/]{2,5}"])
def test_regex(registry, device, pattern):
    texts = sample(registry, [spec("regex", pattern=pattern)], device)
    assert all(re.fullmatch(pattern, text) for text in texts) and len(set(texts)) > 1


def test_json_schema(registry, device):
    schema = {
        "type": "object",
        "properties": {
            "city": {"enum": ["Zürich", "bada"]},
            "open": {"type": "boolean"},
        },
        "required": ["city", "open"],
        "additionalProperties": False,
    }
    texts = sample(registry, [spec("json_schema", schema=schema)], device, count=64)
    valid = {
        (city, is_open) for city in ("Zürich", "bada") for is_open in (True, False)
    }
    assert {tuple(json.loads(text).values()) for text in texts} == valid


def test_two_constraints_both_hold(registry, device):
    choice = spec("choice", choices=["bada", "12", "kelo"])
    grammar = spec("grammar", grammar="start: /[a-z]/+")
    assert set(sample(registry, [choice, grammar], device, count=32)) == {
        "bada",
        "kelo",
    }


def test_compiled_constraints_are_cached_with_a_bound():
    compiler = compiler_for(Vocabulary(SIZE, Tokenizer))
    first = compiler.compile(Constraint("llguidance", "regex", "0"))
    assert compiler.compile(Constraint("llguidance", "regex", "0")) is first
    for number in range(1, MAX_COMPILED + 1):
        compiler.compile(Constraint("llguidance", "regex", str(number)))
    assert compiler.cache.get(Constraint("llguidance", "regex", "1").key)
    assert compiler.compile(Constraint("llguidance", "regex", "0")) is not first
