import random

import pytest
import torch

from vllm.logits_specs import LogitsSpec, Registry, Vocabulary


def build(vocabulary_size, name, **args):
    registry = Registry(Vocabulary(vocabulary_size, lambda: None))
    return registry.build(LogitsSpec(name, args))


def test_no_repeat_ngram_against_its_definition(device):
    rng = random.Random(0)
    for _ in range(200):
        ids, size = rng.choices(range(3), k=rng.randint(0, 14)), rng.randint(1, 4)
        window = rng.choice([None, size + rng.randint(0, 5)])
        processor = build(3, "no_repeat_ngram", size=size, window=window)
        for count in range(len(ids) + 1):
            recent = ids[:count][-window if window else 0 :]
            grams = [recent[i : i + size] for i in range(len(recent) - size + 1)]
            banned = [(recent + [token])[-size:] in grams for token in range(3)]
            logits = processor(ids[:count], torch.zeros(3, device=device))
            assert logits.isneginf().tolist() == banned


def test_no_repeat_ngram_on_logits_wider_than_the_vocabulary(device):
    processor = build(16, "no_repeat_ngram", size=1)
    logits = processor([19], torch.zeros(40, device=device))
    assert logits.isneginf().nonzero().tolist() == [[19]]


@pytest.mark.parametrize(
    ("name", "left"), [("allow_tokens", [0, 9]), ("ban_tokens", [*range(1, 9), 10])]
)
def test_a_token_list(device, name, left):
    logits = build(11, name, ids=[9, 0])([], torch.zeros(11, device=device))
    assert logits.isfinite().nonzero().flatten().tolist() == left
