"""Users' batched processors, and the check of all batched ones in an engine."""

import math

import pytest
import torch

from checkpoints import make_tokenizer
from engines import PROMPT, run_together
from processors import spec
from scenarios import REFERENCE, expected
from vllm.logits_specs import BatchedProcessor
from vllm.logits_specs.testing import ProcessorTester

ECHO, NOISY = "batched_processors:Echo", "batched_processors:Noisy"
LOOP = [300, 301, 302, 303] * 3 + [300]
"""A prompt that gives drafts, and repeats."""
FEW = spec("allow_tokens", ids=[300, 301, 302, 303, 304, 305])
CASES = [
    [FEW, spec("dry", multiplier=0.8)],
    [FEW, spec("dry", multiplier=9, base=1.1, allowed_length=1, window=9)],
    [FEW, spec("no_repeat_ngram", size=3, include_prompt=True)],
    [spec("xtc", probability=0.5, threshold=0.01)],
    [spec("typical", p=0.3), spec("top_n_sigma", n=0.5)],
    [spec(ECHO, back=4, often=0.7), spec("no_repeat_ngram", size=9)],
]
"""In each, the batched processors change some scores."""


class Echo(BatchedProcessor):
    """Often forces the token that came `back` tokens ago."""

    def __init__(self, back, often=1, fault=None, rank=None):
        if rank is not None and rank != torch.distributed.get_rank():
            fault = None
        assert fault != "factory"
        self.back, self.often, self.fault = back, often, fault
        self.nan_at = 2 if fault == "nan" else -1

    @classmethod
    def process(cls, logits, batch):
        if any(each.fault == "raise" for each in batch.processors):
            raise KeyError("no such setting")
        ids = batch.last_tokens(4).gather(1, 4 - batch.column("back", torch.int64))
        bonus = 100.0 * (batch.random() < batch.column("often"))
        bonus.masked_fill_(batch.output_lengths == batch.column("nan_at"), math.nan)
        return logits.scatter_add_(1, ids.clamp(min=0), bonus)


class Noisy(BatchedProcessor):
    """Draws from torch's global generator, and keeps a sum of what it drew."""

    total = 0

    @classmethod
    def process(cls, logits, batch):
        noise = torch.rand_like(logits)
        cls.total += noise.sum()
        return logits + noise


def check_like_the_tester(llm, count=10, prompt=LOOP, **options):
    """Compare each token with what `ProcessorTester` makes of transformers' logits.

    It must be the best there, or with `logprobs` have the same logprob.
    """
    tester = ProcessorTester(make_tokenizer(1000), [ECHO], 1032)
    options |= {"seed": 0, "max_tokens": count, "ignore_eos": True}
    requests = [(prompt, {"logits_processors": each} | options) for each in CASES]
    (bystander,), *results = run_together(llm, (PROMPT, {}), *requests)
    assert list(bystander.token_ids) == expected()
    for processors, (output,) in zip(CASES, results, strict=True):
        ids = list(output.token_ids)
        assert len(ids) == count, output.stop_reason
        with torch.no_grad():
            rows = REFERENCE(torch.tensor([prompt + ids[:-1]])).logits[0, -count:]
        lists, is_changed = [each for each in processors if each is FEW], False
        for at, row in enumerate(rows):
            scores = tester.logits_after(processors, ids[:at], prompt, row).log_softmax(
                0
            )
            right = (
                output.logprobs[at][ids[at]].logprob
                if output.logprobs
                else scores.max()
            )
            assert float(scores[ids[at]]) == pytest.approx(float(right), abs=2e-3)
            plain = tester.logits_after(lists, [], prompt, row).log_softmax(0)
            is_changed |= not torch.allclose(scores, plain, atol=0.01)
        assert is_changed, processors


def check_batched_faults(llm, **args):
    messages = {"factory": "Assert", "raise": "KeyError", "nan": "returned NaN"}
    if args:  # Scores must be the same on every rank.
        del messages["nan"]
    lists = [[spec(ECHO, back=1, fault=how, **args)] for how in [None, *messages]]
    (sound,), *results = run_together(
        llm, *((PROMPT, {"logits_processors": each}) for each in lists)
    )
    assert list(sound.token_ids) == PROMPT[-1:] * 6
    for message, (output,) in zip(messages.values(), results, strict=True):
        assert output.finish_reason == "error" and len(output.token_ids) <= 2
        assert f"[0] ({ECHO}): {message}" in output.stop_reason
