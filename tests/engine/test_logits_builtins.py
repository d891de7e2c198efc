"""Each built-in's output is judged by a checker that shares no code with it."""

import json
import re
import shutil

import jsonschema
import lark
import pytest
from tokenizers import Tokenizer, decoders
from transformers import GenerationConfig

from checkpoints import EOS
from engines import PROMPT, engine, generate, greedy, run_together
from processors import spec
from vllm.logits_specs import LogitsSpec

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
    with engine(model, allowed_logits_processors=LIBRARIES) as llm:
        assert set(texts(llm, spec("choice", choices=["yes"]), n=16)) == {"yes"}
        for name in LIBRARIES:
            assert set(texts(llm, spec(name, regex="yes"))) == {"yes"}


def test_a_tokenizer_without_byte_fallback(padded, tmp_path):
    saved = shutil.copytree(padded, tmp_path / "model") / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(saved))
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.save(str(saved))
    pattern = "(bada|é|日){2} [a-e]{3}"
    with engine(str(saved.parent)) as llm:
        found = texts(llm, spec("regex", pattern=pattern))
    assert all(re.fullmatch(pattern.replace("|日", ""), text) for text in found), found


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


def test_an_optional_key_may_follow_a_later_required_one(llm):
    schema = {"properties": {"limit": {}, "path": {}}, "required": ["path"]}
    text = '{"path": 1, "limit": 2}'
    found = texts(
        llm, spec("json_schema", schema=schema), spec("choice", choices=[text])
    )
    assert set(found) == {text}


def test_no_key_comes_twice(llm):
    schema = {"type": "object", "additionalProperties": {"type": "integer"}}
    either = spec("regex", pattern=r'\{"ba": 1, "ba(da)?": 2\}')
    found = texts(llm, spec("json_schema", schema=schema), either)
    assert set(found) == {'{"ba": 1, "bada": 2}'}


def test_unique_items_that_use_up_their_values(llm):
    words = {"type": "string", "pattern": "^(ba|bada|é)$"}
    schema = {"type": "array", "items": words, "uniqueItems": True, "minItems": 3}
    for text in texts(llm, spec("json_schema", schema=schema)):
        assert sorted(json.loads(text)) == ["ba", "bada", "é"]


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


def test_a_constraint_that_holds_up_the_batch_fails(llm):
    """A text has so many parses that each mask costs more than the last."""
    splits = " | ".join(" ".join("s" * parts) for parts in range(2, 10))
    ambiguous = spec("grammar", grammar=f"start: s\ns: /[a-z ]/ | {splits}")
    texts = {i: llm.get_tokenizer().decode([i]) for i in range(300, 1000)}
    long_words = [i for i in texts if re.fullmatch(" ?[a-z]{4,}", texts[i])]
    processors = [spec("allow_tokens", ids=long_words), ambiguous]
    (output,), (bystander,) = run_together(
        llm,
        (PROMPT, {"logits_processors": processors, "max_tokens": 200}),
        (PROMPT, {"max_tokens": 32, "ignore_eos": True}),
    )
    assert output.finish_reason == "error" and "less ambiguous" in output.stop_reason
    assert output.token_ids, "The first masks are quick."
    assert list(bystander.token_ids) == greedy(llm, count=32)
