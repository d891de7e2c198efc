# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Per-request logits processors, given as plain data or as callables."""

import pytest
from transformers import AutoTokenizer

from vllm import SamplingParams
from vllm.logits_specs import LogitsSpec, LogitsSpecError
from vllm.logits_specs.testing import ProcessorFailure, ProcessorTester

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"
COUNT_UP, FAULTY = f"{__name__}:CountUp", f"{__name__}:Faulty"

pytestmark = pytest.mark.skip_global_cleanup


class CountUp:
    """Forces one id after another. Any call too many or too few breaks the run."""

    def __init__(self, first: int):
        self.first, self.calls = first, 0

    def __call__(self, output_ids, logits):
        assert list(output_ids) == list(range(self.first, self.first + self.calls))
        logits[self.first + self.calls] = float("inf")
        self.calls += 1
        return logits


class Faulty:
    def __init__(self, fault: str):
        self.fault = fault

    def __call__(self, output_ids, logits):
        if self.fault == "raise":
            raise RuntimeError("injected")
        return logits[:5] if self.fault == "shape" else logits.fill_(float(self.fault))


@pytest.fixture(scope="module")
def llm(vllm_runner):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")  # For callables only.
        with vllm_runner(
            MODEL,
            allowed_logits_processors=[COUNT_UP, FAULTY],
            dtype="float32",
            enforce_eager=True,
            enable_chunked_prefill=True,
            max_num_batched_tokens=32,
            max_num_seqs=8,
            max_model_len=128,
            kv_cache_memory_bytes=64 << 20,
        ) as runner:
            yield runner.llm


def params(*processors, **options):
    options = {"temperature": 0, "max_tokens": 6, "ignore_eos": True} | options
    return SamplingParams(logits_processors=list(processors), **options)


def generate(llm, *processors, prompt=PROMPT, **options):
    (result,) = llm.generate(prompt, params(*processors, **options))
    return [list(output.token_ids) for output in result.outputs]


def test_token_lists_in_both_forms_hold_together(llm):
    allow = LogitsSpec("allow_tokens", {"ids": list(range(100, 2100))})
    ban = {"name": "ban_tokens", "args": {"ids": list(range(102, 2100))}}
    outputs = generate(llm, allow, ban, n=4, temperature=2, seed=0, max_tokens=24)
    assert {token_id for ids in outputs for token_id in ids} == {100, 101}


def test_no_repeat_ngram(llm):
    allow = LogitsSpec("allow_tokens", {"ids": list(range(100, 106))})
    (ids,) = generate(llm, allow, LogitsSpec("no_repeat_ngram", {"size": 1}))
    assert sorted(ids) == list(range(100, 106))


@pytest.mark.parametrize(
    "processor",
    [LogitsSpec(COUNT_UP, {"first": 500}), CountUp(500)],
    ids=["spec", "callable"],
)
def test_each_sequence_has_its_own_processor(llm, processor):
    """The prompt takes several steps, in which no processor may be called."""
    outputs = generate(llm, processor, prompt="Go on. " * 30, n=3, temperature=1)
    assert outputs == [list(range(500, 506))] * 3


def test_a_later_processor_cannot_undo_a_ban(llm):
    ((favorite, *_),) = generate(llm)

    def prefer(output_ids, logits):
        logits[favorite] = 1000.0
        return logits

    (ids,) = generate(llm, LogitsSpec("ban_tokens", {"ids": [favorite]}), prefer)
    assert favorite not in ids


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("raise", "injected"), ("shape", "shape"), ("nan", "NaN"), ("-inf", "no token")],
)
def test_a_failure_ends_only_its_request(llm, fault, cause):
    faulty = params(LogitsSpec(FAULTY, {"fault": fault}))
    failed, served = (
        r.outputs[0] for r in llm.generate([PROMPT] * 2, [faulty, params()])
    )
    assert failed.finish_reason == "error"
    assert f"logits_processors[0] ({FAULTY})" in failed.stop_reason
    assert cause in failed.stop_reason
    assert [list(served.token_ids)] == generate(llm)


@pytest.mark.parametrize(
    ("name", "args", "cause"),
    [
        ("nope", {}, "unknown name. Known names"),
        ("package.module:Processor", {}, "not allowed here"),
        (COUNT_UP, {"start": 1}, "It takes: first"),
        (COUNT_UP, {"first": object()}, "must be plain data"),
        ("ban_tokens", {"ids": [10**6]}, "ids must be in"),
        ("allow_tokens", {"ids": []}, "leave no token"),
    ],
)
def test_a_wrong_spec_is_refused(llm, name, args, cause):
    with pytest.raises(LogitsSpecError, match=cause):
        generate(llm, LogitsSpec(name, args))
    assert not llm.llm_engine.has_unfinished_requests()


def test_the_tester_needs_no_engine():
    tester = ProcessorTester(AutoTokenizer.from_pretrained(MODEL), [COUNT_UP, FAULTY])
    output = tester.generate([LogitsSpec(COUNT_UP, {"first": 500})], max_tokens=3)
    assert output.token_ids == [500, 501, 502]
    with pytest.raises(ProcessorFailure, match="injected"):
        tester.generate([LogitsSpec(FAULTY, {"fault": "raise"})])
