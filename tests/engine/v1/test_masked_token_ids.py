"""The option is upstream's from 0.35.0 on, and ours before. Both behave alike."""

import pytest

from checkpoints import make_weights, reference_greedy
from engines import NGRAM, PROMPT, answer, engine, engine_config, greedy
from vllm import SamplingParams


@pytest.fixture
def model(checkpoint):
    return checkpoint(1000, 1000, 1000)


def test_a_listed_id_is_never_sampled(model):
    weights = make_weights(1000)
    liked = sorted(set(reference_greedy(weights, PROMPT, 8)))
    with engine(model, masked_token_ids=liked) as llm:
        assert greedy(llm) == reference_greedy(weights, PROMPT, 8, liked)
        # A prompt may still hold one, with its true probability.
        params = SamplingParams(prompt_logprobs=0, max_tokens=1)
        (result,) = answer(llm, [[*PROMPT, liked[0]]], [params])
        assert result.prompt_logprobs[-1][liked[0]].logprob > -100


@pytest.mark.once
@pytest.mark.parametrize("outside", [-1, 1000])
def test_an_id_without_a_row(model, outside):
    with pytest.raises(ValueError, match=rf"masked_token_ids.*1000.*\[{outside}\]"):
        engine_config(model, masked_token_ids=[5, outside])


@pytest.mark.gpu_runner
def test_drafts_that_would_pass_the_mask(model):
    drafts = NGRAM | {"rejection_sample_method": "fly"}
    with pytest.raises(ValueError, match="masked_token_ids.*'fly'"):
        engine_config(model, masked_token_ids=[5], speculative_config=drafts)
