"""What an engine core asks of a constraint: checking drafts, and taking them back."""

import json
import math
import random

import pytest

from tiny import EOS, SIZE
from vllm.constraints.compile.compiler import compiler_for
from vllm.constraints.masks.mask_budget import MaskBudget
from vllm.constraints.masks.matcher import Matcher
from vllm.grammars.constraint import Constraint

WORD = {"type": "string", "pattern": "^(ba|da){1,2}$"}
CONSTRAINTS = [
    ("regex", "(ba|da|é){1,6}"),
    ("regex", "(?s).*"),
    ("choice", '["bada", "ba", "<think>"]'),
    ("json_schema", '{"type": "array", "items": {"type": "boolean"}}'),
    ("json_schema", '{"type": "object", "additionalProperties": {"type": "null"}}'),
    ("json_schema", json.dumps({"type": "array", "uniqueItems": True, "items": WORD})),
    ("grammar", 'start: <think> /[a-z]*/ <|user|> "12" </s>'),
    # llguidance cannot roll these back.
    ("grammar", 'start: word "12"\nword[max_tokens=3]: /[a-d]+/'),
    ("grammar", 'start: word "12"\nword[stop="d"]: /[a-c]*/'),
]


def allowed_ids(matcher):
    bits = int.from_bytes(matcher.next_token_bitmask(), "little")
    return [i for i in range(SIZE) if bits >> i & 1]


@pytest.fixture(params=CONSTRAINTS, ids=str)
def after(request, registry):
    """Makes a matcher that has accepted some ids, and never rolled back."""
    vocabulary = registry.vocabulary
    compiled = compiler_for(vocabulary).compile(
        Constraint("llguidance", *request.param)
    )

    def make(ids):
        matcher = Matcher(compiled, vocabulary.table, MaskBudget(math.inf))
        assert all(map(matcher.try_accept, ids))
        return matcher

    return make


def test_it_accepts_exactly_what_its_mask_allows(after):
    rng, ids = random.Random(0), []
    while len(ids) < 8 and EOS not in ids[:-1]:
        allowed = allowed_ids(after(ids))
        assert [i for i in range(-1, SIZE + 1) if after(ids).try_accept(i)] == allowed
        ids.append(rng.choice(allowed))


def test_rejections_and_rollbacks_leave_no_trace(after):
    rng, matcher, ids = random.Random(0), after([]), []
    for _ in range(150):
        allowed = allowed_ids(matcher)
        assert allowed == allowed_ids(after(ids))
        assert not matcher.try_accept(rng.choice([*set(range(SIZE)) - set(allowed)]))
        if rng.random() < 0.25:
            count = rng.randint(0, len(ids))
            matcher.rollback(count)
            del ids[len(ids) - count :]
        else:
            ids.append(rng.choice(allowed))
            assert matcher.try_accept(ids[-1])
