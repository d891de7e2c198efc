# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The `outlines` and `lm_format_enforcer` specs."""

import json

import jsonschema
import pytest
import regex as re
from transformers import AutoTokenizer

from vllm import SamplingParams
from vllm.logits_specs import LogitsSpec, LogitsSpecError
from vllm.logits_specs.testing import ProcessorTester

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Zürich", "Oslo"]}, "open": {"type": "boolean"}},
    "required": ["city", "open"],
    "additionalProperties": False,
}

pytestmark = pytest.mark.skip_global_cleanup


@pytest.fixture(scope="module", params=["outlines", "lm_format_enforcer"])
def library(request):
    if request.param == "lm_format_enforcer":  # It is no dependency of vLLM's.
        pytest.importorskip("lmformatenforcer")
    return request.param


@pytest.fixture(scope="module")
def llm(vllm_runner, library):
    with vllm_runner(
        MODEL,
        allowed_logits_processors=[library],
        dtype="float32",
        enforce_eager=True,
        max_model_len=128,
        kv_cache_memory_bytes=64 << 20,
    ) as runner:
        yield runner.llm


def texts(llm, library, **args):
    params = SamplingParams(
        logits_processors=[LogitsSpec(library, args)], n=4, seed=0, max_tokens=100
    )
    outputs = llm.generate("Answer:", params)[0].outputs
    assert [output.finish_reason for output in outputs] == ["stop"] * 4
    return [output.text for output in outputs]


def test_each_sequence_matches_the_regex(llm, library):
    pattern = "[0-9]{3}-(café|thé)"
    found = texts(llm, library, regex=pattern)
    assert all(re.fullmatch(pattern, text) for text in found), found
    assert len(set(found)) > 1


def test_each_sequence_is_valid_for_the_schema(llm, library):
    for text in texts(llm, library, json_schema=SCHEMA):
        jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({}, "exactly one of regex and json_schema"),
        ({"regex": "a", "json_schema": SCHEMA}, "exactly one of regex and json_schema"),
        ({"regex": "[a-"}, "position 0"),
    ],
)
def test_a_wrong_constraint_is_refused(llm, library, args, cause):
    with pytest.raises(LogitsSpecError, match=cause):
        texts(llm, library, **args)


def test_the_operator_must_list_it(library):
    tester = ProcessorTester(AutoTokenizer.from_pretrained(MODEL))
    with pytest.raises(LogitsSpecError, match="not allowed here"):
        tester.generate([LogitsSpec(library, {"regex": "a"})])
