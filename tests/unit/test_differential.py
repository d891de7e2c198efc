"""Drawn patterns, grammars and schemas, against `re`, `lark` and `jsonschema`.

What is generated is valid, and what is valid can be generated, apart from the narrowing
that docs/constraints.md lists. `--draws` sets how many are drawn.
"""

import itertools
import json
import random
import re

import jsonschema
import lark
import pytest

from drawn import (
    KEYS,
    SMALL_OBJECTS,
    draw_declared,
    draw_gbnf,
    draw_lark,
    draw_negations,
    draw_object,
    draw_pattern,
    draw_schema,
    draw_set,
    draw_value,
    key_orders,
    layouts,
    with_sets,
)
from languages import Language
from vllm.grammars.regex_reader import stock_dialect
from vllm.logits_specs import LogitsSpecError


@pytest.fixture
def seeds(request):
    return range(request.config.getoption("draws"))


def texts_up_to(length, alphabet):
    rows = (itertools.product(alphabet, repeat=n) for n in range(length + 1))
    return ["".join(row) for row in itertools.chain(*rows)]


def admitted(kind, text, causes, **options):
    try:
        return Language(kind, text, **options)
    except LogitsSpecError as e:
        assert re.search(causes, str(e)), (text, str(e))
        return str(e)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_regex(seeds):
    texts, served = texts_up_to(3, "abA1 \n{é"), 0
    for seed in seeds:
        rng = random.Random(seed)
        pattern = draw_pattern(rng)
        valid = [text for text in texts if re.fullmatch(pattern, text)]
        language = admitted("regex", pattern, "no text matches|cannot be enforced")
        if isinstance(language, str):
            assert "no text" not in language or not valid, pattern
            continue
        served += 1
        assert [text for text in texts if text in language] == valid, pattern
        for _ in range(5):
            text = language.draw(rng, "abA1 ", longest=12)
            assert text is None or re.fullmatch(pattern, text), (pattern, text)
    assert served > 0.7 * len(seeds)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_standard_regex_loses_only_letters_outside_ascii(seeds):
    texts, served = texts_up_to(3, "aA1 \né"), 0
    for pattern in (draw_pattern(random.Random(seed)) for seed in seeds):
        causes = "no text matches|cannot be enforced"
        flags = re.DOTALL if stock_dialect(pattern) == "xgrammar" else 0
        language = admitted("regex", pattern, causes, is_standard=True)
        if isinstance(language, str):
            continue
        served += 1
        for text in texts:
            if (text in language) != bool(re.fullmatch(pattern, text, flags)):
                assert text not in language and "é" in text, (pattern, text)
    assert served > 0.7 * len(seeds)


def parses(parser, text):
    try:
        parser.parse(text)
    except lark.UnexpectedInput:
        return False
    return True


def check_grammar(grammar, as_lark, alphabet, length):
    """Whether it was served."""
    try:
        parser = lark.Lark(as_lark, lexer="dynamic_complete", ambiguity="forest")
    except lark.GrammarError:  # It refuses alternatives that come out the same.
        return False
    texts = texts_up_to(length, alphabet)
    valid = {text for text in texts if parses(parser, text)}
    language = admitted("grammar", grammar, "no text matches")
    if isinstance(language, str):
        assert not valid, grammar
        return False
    allowed = {text for text in texts if text in language}
    assert allowed <= valid, (grammar, allowed - valid)
    for text in valid - allowed:
        # Terminals that would run together need ignored text between them.
        assert "%ignore" in grammar, (grammar, text)
        gaps = itertools.product(["", " "], repeat=len(text))
        spaced = ("".join(map(str.__add__, text, gap)) for gap in gaps)
        assert any(each in language for each in spaced), (grammar, text)
    for text in texts_up_to(2, alphabet):
        assert language.can_end_after(text, alphabet), (grammar, text)
    return True


@pytest.mark.parametrize("ignored", ["", '" "', "/ +/"])
def test_lark(seeds, ignored):
    served = 0
    for seed in seeds[: len(seeds) // 4]:
        grammar = draw_lark(random.Random(seed))
        grammar += f"\n%ignore {ignored}" if ignored else ""
        served += check_grammar(
            grammar, grammar, "ab " if ignored else "ab", 4 if ignored else 6
        )
    assert served > 0.15 * len(seeds)


def test_gbnf(seeds):
    drawn = (draw_gbnf(random.Random(seed)) for seed in seeds[: len(seeds) // 4])
    served = sum(check_grammar(gbnf, as_lark, "ab", 6) for gbnf, as_lark in drawn)
    assert served > 0.15 * len(seeds)


def check_schema(schema, values, rng):
    """Whether it was served."""
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    language = admitted("json_schema", json.dumps(schema), r"at \$")
    if isinstance(language, str):
        assert "no value" not in language or not any(map(is_valid, values)), schema
        return False
    for value in values:
        spellings = (json.dumps(each) for each in key_orders(value))
        is_allowed = any(text in language for text in spellings)
        assert is_allowed == is_valid(value), (schema, value)
    check_generated(schema, language, rng)
    return True


def check_generated(schema, language, rng, spaces=""):
    # Where an object must fail a subschema, a key may have to come twice.
    may_repeat = re.search('"(not|oneOf|if)"', json.dumps(schema))

    def as_object(members):
        assert may_repeat or len(dict(members)) == len(members), (schema, text)
        return dict(members)

    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    for _ in range(8):
        if text := language.draw(rng, "".join(KEYS) + "0123-.ntf" + spaces):
            value = json.loads(text, object_pairs_hook=as_object)
            assert is_valid(value), (schema, text)


def test_json_schema(seeds):
    served = 0
    for seed in range(2 * len(seeds)):
        rng = random.Random(seed)
        schema = draw_schema(rng)
        served += check_schema(schema, [draw_value(rng) for _ in range(60)], rng)
    assert served > 1.4 * len(seeds)


@pytest.mark.parametrize("draw", [draw_schema, draw_negations, draw_object, draw_set])
@pytest.mark.parametrize("is_strict", [False, True])
def test_a_standard_schema_is_valid_in_each_layout(seeds, draw, is_strict):
    served, options = 0, {"is_standard": True, "declared_keys_only": is_strict}
    seeds = seeds[:: 2 if draw is draw_schema else 8]
    for rng in map(random.Random, seeds):
        text = json.dumps(schema := draw(rng))
        language = admitted("json_schema", text, r"at \$", **options)
        if isinstance(language, str):
            continue
        served += 1
        check_generated(schema, language, rng, " \n\t")
        is_valid = jsonschema.Draft202012Validator(schema).is_valid
        for value in (draw_value(rng) for _ in range(12)):
            rows = ([t in language for t in layouts(v)] for v in key_orders(value))
            verdicts = {tuple(set(row)) for row in rows}
            assert (False, True) not in verdicts, (schema, value)
            if not (is_strict and is_valid(value)):
                assert ((True,) in verdicts) == is_valid(value), (schema, value)
    assert served > 0.25 * len(seeds)


def test_a_standard_schema_allows_just_its_declared_keys(seeds):
    options = {"is_standard": True, "declared_keys_only": True}
    for rng in map(random.Random, seeds):
        schema, value = draw_declared(rng)
        language = Language("json_schema", json.dumps(schema), **options)
        for text in layouts(value):
            assert text in language, (schema, text)
        compact = layouts(value)[0]
        for end in re.finditer("}", compact):
            before, after = compact[: end.start()], compact[end.start() :]
            comma = "" if before.endswith("{") else ","
            assert f'{before}{comma}"z":1{after}' not in language, (schema, before)
        check_generated(schema, language, rng, " \n\t")


def test_objects_that_must_fail_subschemas(seeds):
    rngs = map(random.Random, seeds[: len(seeds) // 4])
    served = sum(check_schema(draw_negations(rng), SMALL_OBJECTS, rng) for rng in rngs)
    assert served > 0.15 * len(seeds)


def test_only_required_keys_keep_their_order(seeds):
    served = 0
    for rng in map(random.Random, seeds):
        schema = draw_object(rng)
        if not check_schema(schema, SMALL_OBJECTS, rng):
            continue
        if {"maxProperties", "dependentRequired"} <= schema.keys():
            continue  # Then all keys may have to keep it.
        served += 1
        language = Language("json_schema", json.dumps(schema))
        is_valid = jsonschema.Draft202012Validator(schema).is_valid
        required = schema.get("required", [])
        in_order = [key for key in schema["properties"] if key in required]
        for value in (each for one in SMALL_OBJECTS for each in key_orders(one)):
            is_in_order = [key for key in value if key in required] == in_order
            is_allowed = json.dumps(value) in language
            assert is_allowed == (is_valid(value) and is_in_order), (schema, value)
    assert served > 0.4 * len(seeds)


def test_unique_items(seeds):
    items = [None, True, 0, 1, 5, 0.5, "", "a", "ab", [], [1], {}, {"a": 1, "b": 0.5}]
    served = 0
    for rng in map(random.Random, seeds):
        pools = [rng.sample(items, 3) for _ in range(150)]
        arrays = [rng.choices(pool, k=rng.randint(0, 4)) for pool in pools]
        served += check_schema(draw_set(rng), arrays, rng)
    assert served > 0.8 * len(seeds)


def test_unique_items_among_choices_are_valid_and_never_stuck(seeds):
    served = 0
    for rng in map(random.Random, range(4 * len(seeds))):
        plain = draw_schema(rng)
        if (schema := with_sets(rng, plain)) != plain:
            language = admitted("json_schema", json.dumps(schema), r"at \$")
            if not isinstance(language, str):
                served += 1
                check_generated(schema, language, rng)
    assert served > 0.4 * len(seeds)
