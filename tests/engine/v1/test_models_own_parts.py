"""Models that bring a tokenizer or a sampler of their own."""

import shutil

import pytest
import sentencepiece

from engines import engine, model_runner
from processors import spec
from vllm import SamplingParams

pytestmark = pytest.mark.since("0.36.0")


@pytest.mark.once
def test_a_constraint_may_end_with_ergos_end_of_turn(padded, tmp_path):
    from vllm.tokenizers.ergo import CONTROL_PIECES, INTERACTION_END

    model = shutil.copytree(padded, tmp_path / "model")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["yes no"]),
        model_prefix=model / "tokenizer",
        model_type="char",
        control_symbols=list(CONTROL_PIECES),
    )
    with engine(str(model), tokenizer_mode="ergo") as llm:
        end = llm.get_tokenizer().control_ids[INTERACTION_END]
        params = SamplingParams(
            temperature=0,
            logit_bias={end: 100},
            logits_processors=[spec("regex", pattern="yes[a-z]*")],
        )
        (output,) = llm.generate([[1]], params)[0].outputs
    assert (output.text, output.token_ids[-1]) == ("yes", end)


@pytest.mark.gpu_runner
def test_deepseeks_fused_head_serves_only_plain_requests(padded):
    """Its kernels need ROCm, so this asks it about a real sampler's requests."""
    from vllm.models.deepseek_v41.amd.mono.lm_head import head

    markers = {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}
    with engine(padded, reasoning_config=markers) as llm:
        sampler = model_runner(llm).sampler
        assert not head.custom_processors(sampler)
        for options, reason in [
            ({}, None),
            ({"thinking_token_budget": 4}, "a thinking budget"),
            ({"logits_processors": [spec("ban_tokens", ids=[7])]}, "logits processors"),
        ]:
            params = SamplingParams(temperature=0, **options)
            sampler.add_request(0, params)
            assert head.unsupported_reason(sampler, 0, params) == reason
