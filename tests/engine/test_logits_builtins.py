"""Each built-in's output is judged by a checker that shares no code with it."""

import gc
import json
import re
import weakref

import jsonschema
import lark
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import GenerationConfig

from checkpoints import EOS
from engines import engine, generate, greedy
from processors import spec
from vllm.logits_specs import LogitsSpec, Registry, Vocabulary
from vllm.logits_specs.compiler import MAX_COMPILED, Constraint
from vllm.logits_specs.runtime.bitmask import apply_masks
from vllm.logits_specs.runtime.chain import Chain, Job, run

pytestmark = pytest.mark.once

LIBRARIES = ["lm_format_enforcer", "outlines"]
PATTERNS = [r"\d{3}-\d{4}", r"(café|naïve|日本語|🙂) [a-z/]{2,5}", r"[α-ω]{3}"]
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Zürich", "東京", "bada"]},
        "name": {"type": "string", "maxLength": 6},
        "open": {"type": "boolean"},
        "tags": {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2},
    },
    "required": ["city", "name", "open", "tags"],
    "additionalProperties": False,
}
GRAMMAR = r"""
?start: sum
?sum: atom | sum "+" atom -> add
?atom: DIGIT | "π" | "(" sum ")"
%import common.DIGIT
"""


@pytest.fixture(scope="module", params=["llama", "bytes"])
def llm(request, checkpoint):
    model = checkpoint(1032, 1032, 1000, style=request.param)
    with engine(model, allowed_logits_processors=LIBRARIES) as llm:
        yield llm


def texts(llm, *processors, **options):
    options = {"n": 8, "seed": 0, "max_tokens": 240, "ignore_eos": False} | options
    outputs = generate(llm, logits_processors=list(processors), **options)
    assert {(o.finish_reason, o.stop_reason) for o in outputs} == {("stop", None)}
    return [output.text for output in outputs]


def test_a_stale_eos_id_does_not_count_as_the_end(checkpoint):
    model = checkpoint(1032, 1032, 1000, eos_token_id=500)
    GenerationConfig(eos_token_id=EOS).save_pretrained(model)
    with engine(model) as llm:
        assert set(texts(llm, spec("choice", choices=["yes"]), n=16)) == {"yes"}


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("name", ["regex", *LIBRARIES])
def test_regex(llm, name, pattern):
    args = {"pattern" if name == "regex" else "regex": pattern}
    if name == "outlines":  # Its \d has digits that Python does not know yet.
        args["regex"] = pattern.replace(r"\d", "[0-9]")
    found = texts(llm, spec(name, **args))
    assert all(re.fullmatch(pattern, text) for text in found), found
    assert len(set(found)) > 1


@pytest.mark.parametrize("name", ["json_schema", *LIBRARIES])
def test_json_schema(llm, name):
    args = {"schema" if name == "json_schema" else "json_schema": SCHEMA}
    found = [json.loads(text) for text in texts(llm, spec(name, **args))]
    for value in found:
        if name == "lm_format_enforcer":  # It does not count a string's leading spaces.
            value["name"] = value["name"].lstrip(" ")
        jsonschema.validate(value, SCHEMA)
    assert any(not value["city"].isascii() for value in found)


def test_a_schema_as_text_and_with_references(llm):
    node = {
        "anyOf": [
            {"type": "null"},
            {"type": "array", "items": {"$ref": "#"}, "maxItems": 1},
        ]
    }
    for text in texts(llm, spec("json_schema", schema=json.dumps(node))):
        jsonschema.validate(json.loads(text), node)


def test_a_recursive_grammar(llm):
    def end_soon(output_ids, logits):
        logits[EOS] += 3
        return logits

    found = texts(
        llm, end_soon, LogitsSpec("grammar", {"grammar": GRAMMAR}), n=64, temperature=2
    )
    parser = lark.Lark(GRAMMAR)
    for text in found:
        parser.parse(text)
    assert any("(" in text for text in found)


def test_choice(llm):
    choices = ['say "no"\n', "a", "ab", "oui, ça va", "はい", "🙂\\", "\x7f", ""]
    found = set(texts(llm, spec("choice", choices=choices), n=64))
    assert found <= set(choices) and len(found) >= 5


@pytest.mark.parametrize("name", ["regex", *LIBRARIES])
def test_only_eos_follows_a_finished_constraint(llm, name):
    args = {"pattern" if name == "regex" else "regex": "7"}
    assert greedy(llm, count=4, logits_processors=[spec(name, **args)])[1:] == [EOS] * 3


def test_a_fixed_string_has_other_tokenizations(llm):
    choice = spec("choice", choices=["bada"])
    first = greedy(llm, count=1, logits_processors=[choice])
    processors = [spec("ban_tokens", ids=first), choice]
    (output,) = generate(llm, logits_processors=processors, ignore_eos=False)
    assert output.text == "bada"


def test_token_lists_up_to_the_whole_vocabulary(llm):
    allow = spec("allow_tokens", ids=list(range(1032)))
    assert greedy(llm, logits_processors=[allow]) == greedy(llm)
    ban = spec("ban_tokens", ids=[i for i in range(1032) if i != 77])
    assert greedy(llm, count=2, logits_processors=[allow, ban]) == [77, 77]
    assert set(greedy(llm, logits_processors=[spec("allow_tokens", ids=[5, 6])])) <= {
        5,
        6,
    }


def test_no_repeat_ngram(llm):
    processors = [
        spec("allow_tokens", ids=list(range(5, 11))),
        spec("no_repeat_ngram", size=2),
    ]
    ids = greedy(llm, count=16, logits_processors=processors)
    assert len(set(zip(ids, ids[1:], strict=False))) == 15


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    ids=st.lists(st.integers(0, 2), max_size=14),
    size=st.integers(1, 4),
    extra=st.none() | st.integers(0, 5),
)
def test_no_repeat_ngram_against_its_definition(ids, size, extra):
    window = None if extra is None else size + extra
    registry = Registry(Vocabulary(3, lambda: None))
    processor = registry.build(
        LogitsSpec("no_repeat_ngram", {"size": size, "window": window})
    )
    for count in range(len(ids) + 1):
        recent = ids[:count][-window if window else 0 :]
        grams = [recent[i : i + size] for i in range(len(recent) - size + 1)]
        banned = [(recent + [token])[-size:] in grams for token in range(3)]
        assert processor(ids[:count], torch.zeros(3)).isneginf().tolist() == banned


def test_no_repeat_ngram_on_logits_wider_than_the_vocabulary():
    registry = Registry(Vocabulary(16, lambda: None))
    processor = registry.build(LogitsSpec("no_repeat_ngram", {"size": 1}))
    assert processor([19], torch.zeros(40)).isneginf().nonzero().tolist() == [[19]]


def test_a_failure_does_not_keep_its_batch_alive():
    chain = Chain(Registry(Vocabulary(3, lambda: None)), [lambda ids, logits: 1 / 0])
    logits = torch.zeros(1, 3)
    alive = weakref.ref(logits)
    gc.disable()
    try:
        failure = run([Job(0, chain, [], [])], logits)[0]
        del logits
        assert alive() is None and "1 / 0" in failure.trace
    finally:
        gc.enable()


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.data(), st.integers(1, 40), st.sampled_from([torch.float32, torch.float64]))
def test_masks_against_their_definition(data, width, dtype):
    """float64 takes the path of a GPU. Masks may be wider or narrower than logits."""
    score = st.sampled_from([0.0, -2.0, 3.0, torch.inf, -torch.inf, torch.nan])
    scores = data.draw(st.lists(score, min_size=3 * width, max_size=3 * width))
    logits = torch.tensor(scores, dtype=dtype).view(3, width)
    masks = data.draw(st.dictionaries(st.integers(0, 2), st.binary(), min_size=1))
    expected = logits.clone()
    for row, bits in masks.items():
        for i in range(width):
            kept = int.from_bytes(bits, "little") >> i & 1
            expected[row, i] = expected[row, i].clamp(max=1e30) if kept else -torch.inf
    peaks = apply_masks(logits, list(masks), list(masks.values()))
    torch.testing.assert_close(logits, expected, equal_nan=True)
    torch.testing.assert_close(peaks, expected[list(masks)].amax(1), equal_nan=True)


def test_the_engines_tokenizer_is_unchanged(llm):
    tokenizer = llm.get_tokenizer()

    def state():
        return (
            tokenizer.backend_tokenizer.to_str(),
            type(tokenizer),
            set(vars(tokenizer)),
        )

    greedy(llm)
    before = state()
    for name in LIBRARIES:
        texts(llm, spec(name, regex="[ab]"), n=1)
    assert state() == before


def test_compiled_constraints_are_cached_with_a_bound(llm):
    compiler = Vocabulary(1032, llm.get_tokenizer).compiler
    first = compiler.compile(Constraint("llguidance", "regex", "0"))
    assert compiler.compile(Constraint("llguidance", "regex", "0")) is first
    for number in range(1, MAX_COMPILED + 1):
        compiler.compile(Constraint("llguidance", "regex", str(number)))
    assert len(compiler.compiled) == MAX_COMPILED
    assert compiler.compile(Constraint("llguidance", "regex", "0")) is not first


def test_a_constraint_that_holds_up_the_batch_fails(llm, monkeypatch):
    monkeypatch.setattr("vllm.logits_specs.constrained.MAX_STEP_SECONDS", -1)
    (output,) = generate(llm, logits_processors=[spec("grammar", grammar=GRAMMAR)])
    assert output.finish_reason == "error" and "less ambiguous" in output.stop_reason
