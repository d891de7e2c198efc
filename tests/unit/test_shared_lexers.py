"""Sequences share a lexer and a cache, and neither lets one harm another."""

import contextlib
import json
import math
import random
import time

import pytest

from tiny import EOS, SIZE, Tokenizer, sample, spec
from vllm.constraints.compile.compiler import Compiler
from vllm.constraints.compile.libraries import llguidance
from vllm.constraints.masks.mask_budget import MaskBudget
from vllm.constraints.masks.matcher import Matcher
from vllm.constraints.masks.moving_matcher import MovingMatcher
from vllm.grammars import memos
from vllm.grammars.constraint import Constraint
from vllm.grammars.regex_reader import containing_a_match
from vllm.logits_specs import LogitsSpecError, Registry, Vocabulary

TABLE = Vocabulary(SIZE, Tokenizer).table
A, B = (TABLE.texts.index(letter) for letter in (b"a", b"b"))
# Each ending of a text is a state of its own.
HUNGRY = "[ab]*a[ab]{20}"


def compiled(kind, text, compiler=None):
    return (compiler or Compiler(TABLE)).compile(Constraint("llguidance", kind, text))


def new_matcher(grammar, seconds=math.inf):
    return Matcher(grammar, TABLE, MaskBudget(seconds))


def allowed_ids(matcher):
    bits = int.from_bytes(matcher.next_token_bitmask(), "little")
    return [i for i in range(SIZE) if bits >> i & 1]


def walk(matcher, seed, count=40):
    rng = random.Random(seed)
    for _ in range(count):
        assert {A, B} <= set(allowed_ids(matcher))
        assert matcher.try_accept(rng.choice([A, B]))


def fill(grammar):
    """Use up the shared lexer, as another sequence would."""
    rng, other = random.Random(0), grammar.lexer.start.deep_copy()
    other.validate_tokens(rng.choices([A, B], k=2000))
    assert grammar.lexer.failure()


@pytest.fixture
def small_lexers(monkeypatch):
    monkeypatch.setattr(llguidance, "_MAX_LEXER_STATES", 300)


def test_a_batch_that_fills_its_lexer_many_times(small_lexers, device):
    registry = Registry(Vocabulary(SIZE, Tokenizer))
    pattern = "[ab]{0,15}a[ab]{12}"
    texts = sample(registry, [spec("regex", pattern=pattern)], device, count=64)
    assert all(text[-13] == "a" for text in texts) and len(set(texts)) > 32


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("regex", HUNGRY),
        # llguidance cannot roll this back.
        ("grammar", f'start: word "12"\nword[max_tokens=3000]: /{HUNGRY}/'),
    ],
)
@pytest.mark.parametrize("first", ["mask", "accept", "reject", "rollback", "forced"])
def test_whichever_call_meets_the_full_lexer(small_lexers, kind, text, first):
    grammar = compiled(kind, text)
    shared, alone = new_matcher(grammar), new_matcher(compiled(kind, text))
    for matcher in (shared, alone):
        walk(matcher, seed=1, count=25)
    fill(grammar)
    call = {
        "mask": allowed_ids,
        "accept": lambda matcher: matcher.try_accept(A),
        "reject": lambda matcher: matcher.try_accept(B + 1),
        "rollback": lambda matcher: matcher.rollback(3),
        "forced": lambda matcher: matcher.forced_bytes(),
    }[first]
    assert call(shared) == call(alone)
    for _ in range(22):
        assert allowed_ids(shared) == allowed_ids(alone)
        assert shared.try_accept(B) and alone.try_accept(B)


def test_drafts_are_validated_after_the_lexer_was_filled(small_lexers):
    grammar = compiled("regex", HUNGRY)
    matcher = MovingMatcher(grammar)
    assert matcher.try_consume_tokens([A] * 21) == 21
    fill(grammar)
    assert matcher.validate_tokens([B, A, B + 1]) == 2 and matcher.is_accepting()


def test_forced_text_is_whole_after_the_lexer_was_filled(small_lexers):
    grammar = compiled("regex", f"{HUNGRY}-forced")
    matcher = new_matcher(grammar)
    assert all(map(matcher.try_accept, [A] * 21 + [TABLE.texts.index(b"-")]))
    fill(grammar)
    assert matcher.forced_bytes() == b"forced"


def test_a_set_remembers_its_items_after_the_lexer_was_filled(small_lexers):
    items = {"type": "string", "pattern": "^(b{1,2}|a[ab]*a[ab]{20})$"}
    schema = {"type": "array", "items": items, "uniqueItems": True}
    grammar = compiled("json_schema", json.dumps(schema))
    ids = [TABLE.texts.index(bytes([byte])) for byte in b'["b", "bb", "']
    matcher = new_matcher(grammar)
    assert all(map(matcher.try_accept, ids))
    other = grammar.lexer.start.deep_copy()
    other.validate_tokens([*ids[:2], A, *random.Random(0).choices([A, B], k=2000)])
    assert grammar.lexer.failure()
    assert allowed_ids(matcher) == [A] and not matcher.try_accept(B)


def test_looking_ahead_too_far_fails_nobody(small_lexers):
    grammar = compiled("regex", "a{1000}")
    greedy, other = new_matcher(grammar), new_matcher(grammar)
    assert greedy.forced_bytes() == b""
    assert allowed_ids(greedy) == allowed_ids(other) == [A]


def test_a_sequence_that_is_too_much_alone_fails_alone(small_lexers):
    grammar = compiled("regex", "a{1000}|b{9}")
    guilty, innocent = new_matcher(grammar), new_matcher(grammar)
    assert innocent.try_accept(B)
    with pytest.raises(LogitsSpecError, match=r"too many states: \d+ >= 300\."):
        for _ in range(1000):
            assert guilty.try_accept(A)
    assert allowed_ids(innocent) == [B]


def test_moving_is_charged_only_to_a_sequence_that_was_alone(small_lexers, monkeypatch):
    now, build = [0.0], llguidance.LLGuidance._new_matcher

    def slowly(*arguments):
        now[0] += 10
        return build(*arguments)

    monkeypatch.setattr(time, "thread_time", lambda: now[0])
    monkeypatch.setattr(llguidance.LLGuidance, "_new_matcher", slowly)
    grammar = compiled("regex", HUNGRY)
    innocent, _ = new_matcher(grammar, 1), new_matcher(grammar)
    fill(grammar)
    walk(innocent, seed=0, count=5)
    with pytest.raises(LogitsSpecError, match="masks took over 1 s"):
        walk(new_matcher(compiled("regex", HUNGRY), 1), seed=0, count=200)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("regex", "[ab]{0,9}a[ab]{7}"),
        ("grammar", 'start: <think> (/[ab]{0,5}a[ab]{4}/ "12")+ <|user|> "é"'),
        ("json_schema", '{"type": "string", "pattern": "^[ab]{0,9}a[ab]{7}$"}'),
    ],
)
def test_wherever_the_lexer_becomes_full(monkeypatch, kind, text):
    roomy, rng, num_moved = compiled(kind, text), random.Random(0), 0
    for states in range(16, 80, 7):
        monkeypatch.setattr(llguidance, "_MAX_LEXER_STATES", states)
        with contextlib.suppress(LogitsSpecError):  # Too few even alone.
            small = compiled(kind, text)
            first = small.lexer
            pairs = [(new_matcher(small), new_matcher(roomy)) for _ in range(8)]
            for shared, plain in rng.choices(pairs, k=100):
                token_id = rng.choice(allowed := allowed_ids(plain))
                if rng.random() < 0.5 or token_id == EOS:
                    assert allowed_ids(shared) == allowed
                assert shared.try_accept(token_id) and plain.try_accept(token_id)
                assert shared.has_ended() == plain.has_ended()
            num_moved += small.lexer is not first
    assert num_moved


def test_a_lexer_that_grows_pushes_older_constraints_out(monkeypatch):
    monkeypatch.setenv("VLLM_MAX_CONSTRAINT_CACHE_MIB", "4")
    compiler = Compiler(TABLE)
    patterns = [f"[ab]*a[ab]{{{count}}}" for count in range(20, 26)]
    grammars = [compiled("regex", pattern, compiler) for pattern in patterns]

    def kept():
        keys = (Constraint("llguidance", "regex", each).key for each in patterns)
        return list(filter(None, map(compiler.cache.get, keys)))

    assert kept() == grammars
    for grammar in grammars[::-1]:
        walk(new_matcher(grammar), seed=0, count=250)
    assert 0 < len(kept()) < len(grammars)
    assert 1 << 20 < sum(grammar.lexer_bytes for grammar in kept()) <= 4 << 20


def test_large_constraints_are_kept_by_their_size(monkeypatch):
    monkeypatch.setenv("VLLM_MAX_CONSTRAINT_CACHE_MIB", "1")
    compiler = Compiler(TABLE)
    texts = [json.dumps([f"{seed}-{i}" for i in range(5000)]) for seed in range(2)]
    first, last = (compiled("choice", text, compiler) for text in texts)
    assert compiled("choice", texts[1], compiler) is last
    assert compiled("choice", texts[0], compiler) is not first


def test_the_readers_forget_what_they_have_built(monkeypatch):
    schema = '{"type": "string", "pattern": "remembered"}'
    monkeypatch.setattr(memos, "_MOST_SECONDS", math.inf)
    compiled("json_schema", schema)
    assert containing_a_match.cache_info().currsize
    monkeypatch.setattr(memos, "_MOST_SECONDS", 0)
    compiled("json_schema", schema)
    assert not containing_a_match.cache_info().currsize
