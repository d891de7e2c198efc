"""Reasoning under other parsers and under speculation, on an engine in this process."""

import itertools

import pytest

from checkpoints import EOS
from engines import NGRAM, engine, greedy, metric
from processors import spec
from thinking import HARMONY_HEAD, THOUGHT, TOKENIZER, ids, prompt
from vllm import SamplingParams

YES = spec("choice", choices=["yes"])
ANY = spec("regex", pattern="(?s).*")
NAMES = map(str, itertools.count())


def unchanged(output_ids, logits):
    return logits


def force_300(output_ids, logits):
    logits[300] = float("inf")
    return logits


def chat(llm, prompt_ids, *processors, **options):
    """The output's ids, for a request that is marked as the chat route marks it."""
    core, name = llm.llm_engine, next(NAMES)
    options = {"max_tokens": 24, "temperature": 0} | options
    params = SamplingParams(logits_processors=list(processors), **options)
    request = core.input_processor.process_inputs(
        name, {"type": "token", "prompt_token_ids": prompt_ids}, params, ("generate",)
    )
    request.reasoning_parser_kwargs = {"chat_template_kwargs": {}}
    core.add_request(name, request, params)
    results = []
    while core.has_unfinished_requests():
        results += core.step()
    return list(results[-1].outputs[0].token_ids)


def text(output_ids):
    assert output_ids[-1] == EOS
    return TOKENIZER.decode(output_ids[:-1])


in_core_or_worker = pytest.mark.parametrize("before", [[], [ANY, unchanged]])


class TestDeepSeek:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, thinker, runner):
        options = {"reasoning_parser": "deepseek_r1", "disable_log_stats": False}
        if runner == "gpu":
            options["speculative_config"] = dict(NGRAM)
        with engine(thinker, **options) as llm:
            yield llm

    @in_core_or_worker
    def test_the_answer_is_constrained(self, llm, before):
        output = chat(llm, prompt("talk"), *before, YES)
        assert text(output) == f"<think>{THOUGHT}</think>yes"

    def test_generate_is_constrained_from_the_first_token(self, llm):
        options = {"logits_processors": [YES], "ignore_eos": False}
        assert text(greedy(llm, prompt("talk"), **options)) == "yes"

    def test_the_budget_outbids_a_forced_token(self, llm):
        begun = prompt("talk") + ids("<think>")
        output = chat(llm, begun, force_300, thinking_token_budget=2, max_tokens=4)
        assert output == [300, 300, *ids("</think>"), 300]

    @pytest.mark.gpu_runner
    @pytest.mark.parametrize(("answer", "accepted"), [("8", 1), ("7", 2)])
    def test_drafts_that_cross_the_end_of_the_reasoning(self, llm, answer, accepted):
        """From the prompt, the drafts after the first token are `</think>77`."""
        first = ids(THOUGHT)[0]  # What the model has learnt to begin with.
        asked = [*ids("<think>"), first, *ids("</think>77"), *prompt("talk")]
        asked += ids("<think>")
        options = {"thinking_token_budget": 1}
        before = metric(llm, "spec_decode_num_accepted_tokens")
        output = chat(llm, asked, spec("choice", choices=[answer]), **options)
        assert output == [first, *ids(f"</think>{answer}"), EOS]
        assert metric(llm, "spec_decode_num_accepted_tokens") - before == accepted


@pytest.mark.once
def test_gpt_oss_answers_on_the_final_channel(thinker):
    with engine(thinker, reasoning_parser="openai_gptoss") as llm:
        for before in ([], [ANY, unchanged]):
            output = chat(llm, prompt("harmony"), *before, YES)
            assert text(output) == f"{HARMONY_HEAD}yes"


@pytest.mark.once
def test_the_engines_own_enable_in_reasoning(thinker):
    config = {"reasoning_parser": "deepseek_r1", "enable_in_reasoning": True}
    with engine(thinker, structured_outputs_config=config) as llm:
        for before in ([], [ANY, unchanged]):
            assert text(chat(llm, prompt("talk"), *before, YES)) == "yes"
