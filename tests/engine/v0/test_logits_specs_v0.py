"""The guarantees that a processor gets, in every way that the V0 engine schedules."""

import math
import random

import pytest
import transformers

from engines import PROMPT, answer, engine, generate, run_together
from processors import (
    FAULTY,
    RECORDER,
    Counter,
    Gambler,
    assert_one_call_per_token,
    faulty,
    recorder,
    spec,
)
from scenarios import REFERENCE, check_faults, check_guarantees, expected
from vllm import SamplingParams

OPTIONS = {"allowed_logits_processors": [RECORDER, FAULTY]}


@pytest.fixture
def llm(padded):
    with engine(padded, **OPTIONS) as llm:
        yield llm


def test_guarantees(llm, tmp_path):
    check_guarantees(llm, tmp_path / "events")


def test_faults(llm):
    check_faults(llm)


def test_beside_prompt_logprobs(llm):
    greedy = {"temperature": 0, "max_tokens": 2}
    params = [
        SamplingParams(prompt_logprobs=1, **greedy),
        SamplingParams(logits_processors=[Counter()], **greedy),
        SamplingParams(prompt_logprobs=1, logits_processors=[Counter()], **greedy),
    ]
    plain, counted, both = answer(llm, [PROMPT] * 3, params)
    assert plain.outputs[0].token_ids == expected(count=2)
    assert counted.outputs[0].token_ids == both.outputs[0].token_ids == [300, 301]
    assert both.prompt_logprobs[1] == pytest.approx(plain.prompt_logprobs[1])


def test_each_sequence_draws_its_first_token_after_its_own_processor(llm, tmp_path):
    log = tmp_path / "events"
    base = {"temperature": 1.0, "max_tokens": 3, "logits_processors": [recorder(log)]}
    # Some sequences share their first token, and some end with it.
    few = {"logits_processors": [recorder(log, among=[77, 80])], "stop_token_ids": [77]}
    results = run_together(
        llm,
        (PROMPT, base | {"n": 3, "prompt_logprobs": 1, "logprobs": 1}),
        (PROMPT, {}),
        (PROMPT, base | {"n": 4, "seed": 1, "presence_penalty": 1.0}),
        (PROMPT, base | few | {"n": 8}),
    )
    assert results.pop(1)[0].token_ids == expected()
    outputs = [output.token_ids for result in results for output in result]
    assert len(outputs) == 15
    assert_one_call_per_token(log, [(PROMPT, ids) for ids in outputs], REFERENCE)


def test_a_seed_still_decides_the_forks(llm):
    options = {"n": 4, "seed": 1, "logits_processors": [faulty("raise", at=99)]}
    once, again = ([o.token_ids for o in generate(llm, **options)] for _ in range(2))
    assert once == again and len({ids[0] for ids in once}) > 1


def test_a_random_callable_follows_the_callers_seed_and_leaves_it(llm):
    def run(seed):
        random.seed(seed)
        (output,) = generate(llm, temperature=0, logits_processors=[gambler])
        assert random.random() == random.Random(seed).random()
        return output.token_ids

    gambler = Gambler()
    first, other, again = run(1), run(2), run(1)
    assert first == again != other


def test_half_precision(padded):
    with engine(padded, dtype="bfloat16", **OPTIONS) as llm:
        lists = [[], [Counter()], [spec("regex", pattern="123")], [faulty("nan", at=0)]]
        requests = [(PROMPT, {"logits_processors": each}) for each in lists]
        (plain,), (forced,), (masked,), (failed,) = run_together(llm, *requests)
    assert plain.finish_reason == "length" and masked.text == "123"
    assert forced.token_ids == list(range(300, 306)) and "NaN" in failed.stop_reason


def test_beam_search_takes_callables_but_no_specs(llm):
    def force(output_ids, logits):
        logits[77] = 100
        return logits

    beams = {"use_beam_search": True, "best_of": 2, "temperature": 0, "max_tokens": 2}
    (output,) = generate(llm, logits_processors=[force], **beams)
    assert output.token_ids == [77, 77]
    with pytest.raises(ValueError, match="not supported with beam search"):
        generate(llm, logits_processors=[spec("ban_tokens", ids=[5])], **beams)


def test_callables_work_as_on_stock(llm):
    class Force(transformers.LogitsProcessor):
        def __call__(self, output_ids, logits):
            logits[300 + len(output_ids)] = 0
            return logits

    processors = [lambda _, logits: logits.fill_(-math.inf), Force()]
    (output,) = generate(llm, max_tokens=2, logits_processors=processors)
    assert output.token_ids == [300, 301]


def test_preemption(padded, tmp_path, monkeypatch):
    log, preempted = tmp_path / "events", []
    prompts = [list(range(first, first + 14)) for first in (300, 400, 500, 600)]
    request = {"logits_processors": [recorder(log)], "max_tokens": 8}
    with engine(padded, num_gpu_blocks_override=4, max_model_len=64, **OPTIONS) as llm:
        scheduler = llm.llm_engine.scheduler
        preempt = scheduler._preempt
        monkeypatch.setattr(
            scheduler, "_preempt", lambda *a: preempted.append(preempt(*a))
        )
        results = run_together(llm, *((prompt, request) for prompt in prompts))
    assert preempted
    outputs = [output.token_ids for (output,) in results]
    assert_one_call_per_token(log, zip(prompts, outputs, strict=True), REFERENCE)
