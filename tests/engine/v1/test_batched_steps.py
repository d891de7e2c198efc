"""Batched processors beside drafts, jumps and chunks, and what they transfer."""

import itertools

import pytest

from batched_processors import ECHO, LOOP, check_batched_faults, check_like_the_tester
from checkpoints import EOS
from engines import NGRAM, engine, metric, model_runner, run_together
from jumps import PROCESSED, jumped
from processors import spec
from test_jump_forward import FORCED, TEXT, steps_and_output
from test_spec_masks import having, transfers_in_worker
from vllm.sampling_params import StructuredOutputsParams

OPTIONS = {"allowed_logits_processors": [ECHO], "disable_log_stats": False} | PROCESSED
IDLE = [
    spec("no_repeat_ngram", size=99),
    spec("dry", multiplier=0.8, allowed_length=99),
    spec("top_n_sigma", n=1),
    spec("typical", p=0.9),
    spec("xtc", probability=1, threshold=0.5),
    spec(ECHO, back=1),
]
"""None of them changes a token that is forced."""


def check_transfers(llm):
    """Only a processor that may fail sends something, and nothing waits for that."""
    plain = transfers_in_worker(llm, (LOOP, {"ignore_eos": True}))
    ban, *samplers, own = ((LOOP, {"logits_processors": [each]}) for each in IDLE)
    assert transfers_in_worker(llm, *samplers) == plain
    more = transfers_in_worker(llm, ban, own, *samplers) - plain
    # A user's code has the random generators on loan, whose state is on the host.
    del more["Loan._set_aside.<locals>.<genexpr>", "numpy"]
    assert more == {("BatchedSequences.end_step", "to without waiting"): 1}


class TestJumps:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, padded):
        options = {"jump_forward": True, "max_num_batched_tokens": 16}
        with engine(padded, **OPTIONS, **options) as llm:
            yield llm

    def test_a_prompt_in_chunks(self, llm):
        check_like_the_tester(llm, 4, LOOP * 3, temperature=1.0, logprobs=0)

    def test_steps_that_are_dropped_and_run_again(self, llm, monkeypatch):
        step, count = llm.llm_engine.step, itertools.count(1)

        def preempt_at_times():
            if next(count) % 9 == 0:
                assert llm.reset_prefix_cache(reset_running_requests=True)
            return step()

        monkeypatch.setattr(llm.llm_engine, "step", preempt_at_times)
        check_like_the_tester(llm, 5, temperature=1.0, logprobs=0)
        assert next(count) > 9

    def test_a_chunk_of_the_prompt_cannot_fail(self, llm):
        """Within this prompt, but not at its end, the ban leaves no token."""
        ban = spec("no_repeat_ngram", size=2, include_prompt=True)
        options = {
            "logits_processors": [ban],
            "allowed_token_ids": [77],
            "max_tokens": 1,
        }
        ((output,),) = run_together(llm, ([77] * 40 + [78], options))
        assert list(output.token_ids) == [77]

    def test_samplers_jump_and_count_the_jumped_tokens(self, llm):
        """Only the text before its end tells the last letter from the others."""
        pattern = StructuredOutputsParams(regex="[A-H]QRSTUVWXYZ-QRS[TK]")
        dry = spec("dry", multiplier=99, allowed_length=3)
        _, plain = steps_and_output(llm, structured_outputs=pattern)
        before = jumped(llm)
        _, output = steps_and_output(llm, dry, structured_outputs=pattern)
        assert jumped(llm) > before + 10 and output.text.endswith("K")
        assert plain.text.endswith("T")

    def test_only_those_that_could_ban_a_forced_token_stop_jumps(self, llm):
        for processors, count in (
            (IDLE[1:5], len(TEXT) + 1),
            (IDLE[:1], 0),
            (IDLE[5:], 0),
        ):
            before = jumped(llm)
            _, output = steps_and_output(llm, *processors, FORCED)
            assert jumped(llm) - before == count and TEXT in output.text

    @pytest.mark.gpu_runner
    def test_nothing_waits_for_the_device(self, llm):
        check_transfers(llm)


@pytest.mark.gpu_runner
class TestSpeculation:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, padded):
        with engine(padded, **OPTIONS, speculative_config=dict(NGRAM)) as llm:
            yield llm

    def test_every_token_has_the_distribution_that_it_has_without_drafts(self, llm):
        before = metric(llm, "spec_decode_num_accepted_tokens")
        check_like_the_tester(llm, temperature=1.0, logprobs=0)
        assert metric(llm, "spec_decode_num_accepted_tokens") > before

    @pytest.mark.parametrize("layout", ["in chunks", "known only to the device"])
    def test_other_layouts_of_the_rows(self, llm, monkeypatch, layout):
        if layout == "in chunks":
            rows = "vllm.v1.worker.gpu.spec_decode.rejection_sampler.MAX_CHUNK_BYTES"
            monkeypatch.setattr(rows, 9 * 1032 * 4)
        else:  # As under adaptive verification, which needs a GPU.
            batched = model_runner(llm).logits_specs._batched
            monkeypatch.setattr(batched, "_is_adaptive", True)
        check_like_the_tester(llm, 7)

    def test_they_take_no_more_steps(self, llm):
        options = {"allowed_token_ids": [77], "max_tokens": 18}
        plain, _ = steps_and_output(llm, **options)
        steps, output = steps_and_output(llm, *IDLE, **options)
        assert list(output.token_ids) == [77] * 18 and steps == plain < 12

    def test_only_a_row_that_is_reached_can_fail(self, llm):
        """The drafts are 77s, and the ban leaves no token after five of them."""
        ban = [spec("no_repeat_ngram", size=5), spec("allow_tokens", ids=[77])]
        (short,), (failed,) = run_together(
            llm, having(*ban, max_tokens=5), having(*ban, max_tokens=9)
        )
        assert (short.finish_reason, list(short.token_ids)) == ("length", [77] * 5)
        assert "[0] (no_repeat_ngram): left no token" in failed.stop_reason
        assert list(failed.token_ids) in [[77] * count for count in range(6)]

    def test_a_row_after_the_end_cannot_fail(self, llm):
        ends = [spec("choice", choices=["7"]), spec("no_repeat_ngram", size=1)]
        seven = run_together(llm, having(*ends))[0][0].token_ids[0]
        prompt = [5, seven, EOS, EOS, EOS, 5]
        ((output,),) = run_together(llm, (prompt, {"logits_processors": ends}))
        assert (output.text, output.finish_reason) == ("7", "stop")

    def test_faults(self, llm):
        check_batched_faults(llm)

    def test_nothing_waits_for_the_device(self, llm):
        check_transfers(llm)
