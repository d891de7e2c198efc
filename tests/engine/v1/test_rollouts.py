"""What a trainer gets under a constraint: logprobs, masks and jumped positions.

`check_drawn_requests` has them under preemption, speculation and two ranks.
"""

import math
import warnings

import pytest
from transformers import AutoModelForCausalLM

import vllm
from engines import PROMPT, engine, run_together
from jumps import NO_JUMPS, PROCESSED, TOKENIZER, assert_same_logprobs, own_logprobs
from processors import spec
from recipes import recipe
from scenarios import expected
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

PATTERN = "[A-H]QRSTUV[A-H]{2}WXYZ"
JUMPED = [*range(1, 7), *range(9, 14)]
FORCED = {"logits_processors": [spec("regex", pattern=PATTERN)]}
STANDARD = {"structured_outputs": StructuredOutputsParams(regex=PATTERN)}
ROLLOUT = {"temperature": 0.8, "top_k": 5, "seed": 3, "max_tokens": 20, "logprobs": 0}
R, A = TOKENIZER.convert_tokens_to_ids(["<0x52>", "<0x41>"])


class TestWithMasks:
    OPTIONS = PROCESSED | {"return_sampling_mask": True}

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, padded):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("VLLM_JUMP_FORWARD", "1")
            with engine(padded, **cls.OPTIONS, max_logprobs=-1) as llm:
                yield llm

    def test_all_is_as_if_they_had_been_sampled(self, llm):
        """In one batch, whose rows are as wide as the widest request's."""
        wishes = [
            FORCED | {"n": 2},
            STANDARD | {"logprobs": 3, "flat_logprobs": True},
            FORCED | {"logprobs": None, "logprob_token_ids": [A, R]},
            FORCED | {"logprobs": 1, "stop": "ST"},
            FORCED | {"logprobs": 2, "stop_token_ids": [R]},
            STANDARD | {"max_tokens": 11},
            FORCED | {"logprobs": None},
        ]
        results, sampled = (
            run_together(llm, *((PROMPT, ROLLOUT | wish | more) for wish in wishes))
            for more in ({}, NO_JUMPS)
        )
        for output, plain in zip(sum(results, []), sum(sampled, []), strict=True):
            assert output.token_ids == plain.token_ids
            count = len(output.token_ids)
            assert output.jumped_positions == [i for i in JUMPED if i < count]
            assert output.sampling_mask == plain.sampling_mask
            assert_same_logprobs(output, plain)
        at_q, at_r = results[2][0].logprobs[1:3]
        assert {i: at_r[i].logprob for i in at_r} == {R: 0, A: -math.inf}
        assert at_q[R].logprob == -math.inf and at_r[R].decoded_token == "R"

    @pytest.mark.parametrize("kind", ["DELTA", "CUMULATIVE"])
    def test_each_part_counts_from_its_first_token(self, llm, kind):
        asked = ROLLOUT | FORCED | {"output_kind": RequestOutputKind[kind]}
        core, found = llm.llm_engine, []
        core.add_request("0", {"prompt_token_ids": PROMPT}, SamplingParams(**asked))
        while core.has_unfinished_requests():
            found += [result.outputs[0].jumped_positions for result in core.step()]
        later = [[], [1, 2, 3, 4, 5]] if kind == "DELTA" else [JUMPED[:6], JUMPED]
        assert found == [JUMPED[:6], *later]

    @pytest.mark.once
    def test_wide_logprobs_come_in_parts(self, llm):
        asked = ROLLOUT | {"logits_processors": [spec("regex", pattern="Z{50}")]}
        asked["max_tokens"] = 40
        (wide,), (whole,) = run_together(
            llm, *((PROMPT, asked | {"logprobs": width}) for width in (1000, -1))
        )
        assert wide.jumped_positions == [i for i in range(40) if i not in (0, 33)]
        assert not whole.jumped_positions and own_logprobs(wide) == own_logprobs(whole)
        assert {len(step) for step in wide.logprobs} == {1000}

    @pytest.mark.parametrize("constraint", [FORCED, STANDARD, {}])
    def test_the_recipe_matches_the_engine(self, llm, padded, constraint, monkeypatch):
        def shared(model, **options):
            assert options == self.OPTIONS
            return llm

        monkeypatch.setattr(vllm, "LLM", shared)
        names = {"model": padded, "prompt": "bada", "constraint": constraint}
        names["policy"] = AutoModelForCausalLM.from_pretrained(padded)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "These logprobs")
            exec(recipe("Matching logprobs in a trainer"), names)
        served = own_logprobs(names["output"])
        assert names["logprobs"].tolist() == pytest.approx(served, abs=1e-3)
        assert (~names["in_loss"]).sum() == (len(JUMPED) if constraint else 0)


@pytest.mark.once
def test_a_rollout_with_a_constraint_and_no_masks_is_warned_of(padded):
    with engine(padded, **PROCESSED) as llm:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "These logprobs")
            others = [{}, FORCED | {"logprobs": None}, FORCED | {"logprobs": 2}]
            run_together(llm, *((PROMPT, ROLLOUT | each) for each in others))
        with pytest.warns(RuntimeWarning, match="importance ratio.*top_k=512"):
            run_together(llm, (PROMPT, ROLLOUT | FORCED))


@pytest.mark.once
def test_processed_logits_are_0_for_a_jumped_token(padded):
    with engine(padded, logprobs_mode="processed_logits", jump_forward=True) as llm:
        ((output,),) = run_together(llm, (PROMPT, ROLLOUT | FORCED))
    zeros = [i for i, logit in enumerate(own_logprobs(output)) if logit == 0]
    assert zeros == output.jumped_positions == JUMPED


@pytest.mark.gpu_runner
def test_a_jump_after_accepted_drafts(padded, checkpoint):
    """The model drafts for itself, and the constraint leaves room for three tokens."""
    same = checkpoint(1000, 1000, 1000)
    drafter = {"method": "draft_model", "model": same, "num_speculative_tokens": 2}
    options = TestWithMasks.OPTIONS | {"speculative_config": drafter}
    free = expected(count=3)
    size = len(TOKENIZER.decode([A, *free])) - 1
    asked = ROLLOUT | {"top_k": 1, "output_kind": RequestOutputKind.DELTA}
    asked["logits_processors"] = [spec("regex", pattern=f"(?s).{{{size}}}QRSTUVWX")]
    with engine(padded, jump_forward=True, **options) as llm:
        core, parts = llm.llm_engine, []
        core.add_request("0", {"prompt_token_ids": PROMPT}, SamplingParams(**asked))
        while core.has_unfinished_requests():
            parts += [result.outputs[0] for result in core.step()]
    _, part = parts  # Two drafts, the Q that is sampled after them, and the jump.
    assert part.token_ids[:2] == free[1:] and part.jumped_positions == [*range(3, 11)]
    assert part.sampling_mask.token_ids == [[i] for i in part.token_ids]
    assert own_logprobs(part) == [0] * 11
