"""Batched processors in an engine. `tests/unit` holds them to their definitions."""

import re

import pytest
import torch
from transformers import NoRepeatNGramLogitsProcessor, TypicalLogitsWarper

from batched_processors import (
    ECHO,
    check_batched_faults,
    check_like_the_tester,
)
from checkpoints import EOS, make_tokenizer
from engines import PROMPT, engine, generate, run_together
from processors import FAULTY, GAMBLER, SCANNER, faulty, spec
from scenarios import expected
from vllm.logits_specs.testing import ProcessorTester

TOKENIZER = make_tokenizer(1000)
HARSH = [
    spec("dry", multiplier=1e9, allowed_length=0),
    spec("top_n_sigma", n=0.001),
    spec("typical", p=0),
    spec("xtc", probability=1, threshold=0),
]


@pytest.fixture(scope="module")
def llm(padded):
    listed = [ECHO, FAULTY, GAMBLER, SCANNER]
    with engine(padded, allowed_logits_processors=listed) as llm:
        yield llm


def having(*processors, **options):
    return PROMPT, {"logits_processors": list(processors)} | options


def test_each_with_its_own_arguments_in_one_batch(llm):
    check_like_the_tester(llm)


@pytest.mark.once
def test_as_in_transformers():
    tester, random = ProcessorTester(TOKENIZER), torch.Generator().manual_seed(0)
    for size in [1, 2, 3, 4] * 10:
        ids = torch.randint(300, 303, (1, 14), generator=random)
        scores = torch.randn(1, 1000, generator=random) * size
        p = float(torch.rand((), generator=random))
        for theirs, ours in [
            (TypicalLogitsWarper(p), spec("typical", p=p)),
            (
                NoRepeatNGramLogitsProcessor(size),
                spec("no_repeat_ngram", size=size, include_prompt=True),
            ),
        ]:
            found = tester.logits_after([ours], [], ids[0].tolist(), scores[0])
            assert torch.equal(found, theirs(ids, scores.clone())[0])


def test_a_seed_gives_one_text_whatever_else_is_in_the_batch(llm, tmp_path):
    lists = [
        [spec("dry", multiplier=1), spec("xtc", probability=0.5, threshold=0.01)],
        [spec(GAMBLER)],
        [spec(SCANNER, letter="a", log=str(tmp_path / "scans"))],
    ]
    seeded = [having(*each, seed=7, temperature=1.0) for each in lists]
    others = [having(*each, temperature=1.0) for each in lists]
    first = [list(o.token_ids) for (o,) in run_together(llm, *seeded)]
    mixed = [list(o.token_ids) for (o,) in run_together(llm, *others, *seeded[::-1])]
    assert mixed[:2:-1] == first
    assert all(a != b for a, b in zip(mixed, first, strict=False))


def test_each_sequence_has_its_own_seed_and_all_share_one_scan(llm, tmp_path):
    scanner = [spec(SCANNER, letter="a", log=str(tmp_path / "scans"))]
    for seed in (None, -7):
        outputs = generate(llm, logits_processors=scanner, n=4, seed=seed, max_tokens=4)
        assert len({output.text for output in outputs}) == 4
        assert all(output.text.count("a") >= 4 for output in outputs)
    assert len((tmp_path / "scans").read_text().split()) == 1


@pytest.mark.parametrize("own", [[], [faulty("raise", at=99)]], ids=["masks", "chain"])
def test_a_sampler_never_bans_what_a_constraint_leaves(llm, own):
    """Although it is listed first."""
    pattern = spec("regex", pattern="z{4}[0-9]")
    requests = (having(each, *own, pattern, max_tokens=9) for each in HARSH)
    for (output,) in run_together(llm, *requests):
        assert re.fullmatch("z{4}[0-9]", output.text) and output.finish_reason == "stop"


def test_an_ngram_ban_that_leaves_no_token_fails_its_request(llm):
    ban, allow = spec("no_repeat_ngram", size=1), spec("allow_tokens", ids=[77, 78])
    (bystander,), (short,), (failed,) = run_together(
        llm, (PROMPT, {}), having(allow, ban, max_tokens=2), having(allow, ban)
    )
    assert list(bystander.token_ids) == expected()
    assert short.finish_reason == "length" and failed.finish_reason == "error"
    assert sorted(short.token_ids) == sorted(failed.token_ids) == [77, 78]
    assert "left no token" in failed.stop_reason


def test_a_users_batched_processor_fails_only_its_own_request(llm):
    check_batched_faults(llm)


@pytest.mark.v1
def test_a_sampler_does_not_end_an_answer_before_min_tokens(llm):
    options = {"min_tokens": 4, "logit_bias": {EOS: 100}}
    digits = spec("regex", pattern="[0-9]*")
    ((output,),) = run_together(llm, having(HARSH[1], digits, **options))
    assert len(output.token_ids) == 5 and output.token_ids[-1] == EOS
