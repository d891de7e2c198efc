"""Which tokens a jump appends, on a small byte-level BPE."""

import json
import math
import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from drawn import draw_lark, draw_pattern, draw_schema
from vllm.constraints.compile.compiler import compiler_for
from vllm.constraints.masks.forced import ForcedTokens
from vllm.constraints.masks.mask_budget import MaskBudget
from vllm.constraints.masks.matcher import Matcher
from vllm.grammars.constraint import Constraint
from vllm.logits_specs import LogitsSpecError, Vocabulary

EOS = 0
CORPUS = '{"name": "(none)", "internet": "international", "ok": true} '


class Trained:
    """What is read of transformers' fast tokenizers. It puts a space before a text."""

    eos_token_id, all_special_ids = EOS, [EOS, 1]

    def __init__(self):
        self.backend_tokenizer = own = Tokenizer(models.BPE())
        own.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        own.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            special_tokens=["</s>", "<|user|>"],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        own.train_from_iterator([CORPUS * 3], trainer)

    def encode(self, text, add_special_tokens):
        return self.backend_tokenizer.encode(text).ids

    def convert_ids_to_tokens(self, ids):
        return list(map(self.backend_tokenizer.id_to_token, ids))


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary(Trained().backend_tokenizer.get_vocab_size(), Trained)


@pytest.fixture(scope="module")
def forced(vocabulary):
    return ForcedTokens(vocabulary)


def new_matcher(vocabulary, kind, text):
    compiled = compiler_for(vocabulary).compile(Constraint("llguidance", kind, text))
    return Matcher(compiled, vocabulary.table, MaskBudget(math.inf))


def allowed_ids(matcher):
    bits = int.from_bytes(matcher.next_token_bitmask(), "little")
    return [i for i in range(bits.bit_length()) if bits >> i & 1]


@pytest.mark.parametrize(
    ("pattern", "pieces"),
    [
        ('Xname": true', ["name", '":', " true", ""]),
        ("X[ab]", []),
        ("X", [""]),
        # ` "(` is a token, so ` "` is settled only where no bracket can follow.
        ('Xname": ".*', ["name", '":']),
        ('Xname": "[ab]', ["name", '":', ' "']),
        ("Xok intern(et|ational)", ["ok", " "]),
        # Both have the same first byte.
        ("Xok[éè]", ["ok"]),
        # It is text here, but the tokenizer would make a control token of it.
        (r"Xok<\|user\|>ok", []),
    ],
)
def test_pieces(vocabulary, forced, pattern, pieces):
    matcher, texts = new_matcher(vocabulary, "regex", pattern), vocabulary.table.texts
    assert matcher.try_accept(first := texts.index(b"X"))
    assert [texts[i].decode() for i in forced.find([matcher], first, EOS, 99)] == pieces


def test_a_last_token_that_would_merge_with_the_text(vocabulary, forced):
    matcher, texts = new_matcher(vocabulary, "regex", '": true'), vocabulary.table.texts
    assert matcher.try_accept(quote := texts.index(b'"'))
    assert [texts[i] for i in forced.find([matcher], quote, None, 99)] == [
        b":",
        b" true",
    ]


@pytest.mark.parametrize(
    ("kind", "text"),
    [("regex", "z{40000}"), ("grammar", 'start: z "7"\nz[stop="zzq"]: /z{9}/')],
)
def test_what_llguidance_cannot_look_ahead_in(vocabulary, forced, kind, text):
    matcher, z = new_matcher(vocabulary, kind, text), vocabulary.table.texts.index(b"z")
    for _ in range(3):
        assert matcher.try_accept(z) and forced.find([matcher], z, EOS, 99) == []
        assert allowed_ids(matcher) == [z]


def test_drawn_constraints_leave_no_choice_and_keep_their_masks(
    vocabulary, forced, request
):
    texts, num_jumps = vocabulary.table.texts, 0
    draws = [
        ("regex", draw_pattern),
        ("grammar", draw_lark),
        ("json_schema", lambda rng: json.dumps(draw_schema(rng))),
    ]
    for seed in range(request.config.getoption("draws") * 2):
        rng = random.Random(seed)
        kind, draw = draws[seed % 3]
        text = draw(rng)
        try:
            asked, plain = (new_matcher(vocabulary, kind, text) for _ in range(2))
        except LogitsSpecError:
            continue
        ahead = []
        for _ in range(20):
            allowed = allowed_ids(plain)
            assert allowed_ids(asked) == allowed, text
            if ahead:
                assert len({texts[i][:1] for i in allowed}) == 1, text
            token_id = ahead.pop(0) if ahead else rng.choice(allowed)
            assert plain.try_accept(token_id) and asked.try_accept(token_id), text
            if token_id == EOS:
                break
            if not ahead:
                ahead = forced.find([asked], token_id, EOS, rng.randint(1, 9))
                num_jumps += len(ahead) > 1
    assert num_jumps > 10
