import argparse
import json
import math
import shutil
import subprocess
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from checkpoints import EOS, reference_greedy
from engines import (
    NGRAM,
    PROMPT,
    V1,
    Refusal,
    answer,
    engine,
    engine_config,
    generate,
    greedy,
    sampled_ids,
)
from scenarios import PADDING, WEIGHTS
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs

WHISPER = "openai/whisper-tiny"


def masked(model, **options):
    return engine_config(model, **options).model_config.masked_token_ids


class TestPadded:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, padded):
        with engine(padded) as llm:
            yield llm

    def test_greedy(self, llm):
        assert set(reference_greedy(WEIGHTS, PROMPT, 8)) & set(PADDING)
        assert greedy(llm) == reference_greedy(WEIGHTS, PROMPT, 8, PADDING)

    @pytest.mark.parametrize(
        "params", [{}, {"top_k": 4, "top_p": 0.9, "repetition_penalty": 1.5}]
    )
    def test_random(self, llm, params):
        assert max(sampled_ids(llm, **params)) < 1000

    def test_beam_search(self, llm):
        if V1:
            from vllm.sampling_params import BeamSearchParams

            params = BeamSearchParams(beam_width=3, max_tokens=4, ignore_eos=True)
            (result,) = llm.beam_search([{"prompt_token_ids": PROMPT}], params)
            beams = [beam.tokens for beam in result.sequences]
        else:
            outputs = generate(llm, n=3, use_beam_search=True, temperature=0)
            beams = [output.token_ids for output in outputs]
        assert len(beams) == 3 and max(map(max, beams)) < 1000

    def test_prompt_logprobs_stay_unmasked(self, llm):
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        (result,) = answer(llm, [[*PROMPT, 1010]], [params])
        found = result.prompt_logprobs[-1][1010]
        assert math.isfinite(found.logprob if V1 else found)
        assert result.outputs[0].token_ids[0] < 1000

    @pytest.mark.v1
    def test_allowed_token_ids(self, llm):
        assert greedy(llm, count=2, allowed_token_ids=[1005, 77]) == [77, 77]
        with pytest.raises(Refusal, match="vocab_limit.*1005-1006"):
            generate(llm, allowed_token_ids=[1005, 1006])

    @pytest.mark.v1
    def test_logit_bias(self, llm):
        assert greedy(llm, count=1, logit_bias={1005: -100, 77: 100}) == [77]
        with pytest.raises(Refusal, match="id 1005, which vocab_limit"):
            generate(llm, logit_bias={1005: 100})


def test_off_samples_padding(padded):
    with engine(padded, vocab_limit="off") as llm:
        assert greedy(llm) == reference_greedy(WEIGHTS, PROMPT, 8)


def test_a_hole_is_masked_and_tokens_above_it_are_kept(checkpoint, log):
    model = checkpoint(1032, 1032, 1020, holes=range(990, 1010), loud=range(990, 1032))
    with engine(model) as llm:
        ids = sampled_ids(llm)
    assert ids & set(range(1010, 1020))
    assert not ids & {*range(990, 1010), *range(1020, 1032)}
    (line,) = log("vocab_limit=")
    assert "masks 32 of 1032 ids" in line and line.endswith("990-1009, 1020-1031")


@pytest.mark.gpu_runner
def test_speculation(padded):
    # Whatever comes first, the prompt has it followed by padding: that is drafted.
    prompt = [i for token in (77, 78) for i in (token, 1001, 1002, 1003)]
    allowed = [77, 78, *PADDING]
    options = {"speculative_config": dict(NGRAM), "disable_log_stats": False}
    with engine(padded, **options) as llm:
        assert set(greedy(llm, prompt, allowed_token_ids=allowed)) <= {77, 78}
        assert sampled_ids(llm, prompt=prompt, n=3, allowed_token_ids=allowed) <= {
            77,
            78,
        }
        assert greedy(llm) == reference_greedy(WEIGHTS, PROMPT, 8, PADDING)
        metrics = {metric.name: metric for metric in llm.get_metrics()}
    assert metrics["vllm:spec_decode_num_draft_tokens"].value > 0

    synthetic = NGRAM | {
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_rates": [0.5, 0.4, 0.3],
    }
    assert not masked(padded, speculative_config=dict(synthetic))
    with pytest.raises(ValueError, match="vocab_limit=tokenizer.*synthetic"):
        masked(padded, speculative_config=dict(synthetic), vocab_limit="tokenizer")


@pytest.mark.v1
@pytest.mark.gpu_runner
def test_the_placeholder_for_prompt_embeds_stays_masked(padded, tmp_path):
    from vllm.renderers import renderer_from_config

    model = str(shutil.copytree(padded, tmp_path / "model"))
    renderer = renderer_from_config(engine_config(model, enable_prompt_embeds=True))
    assert renderer.tokenizer.convert_tokens_to_ids("<prompt_embeds>") == PADDING[0]
    assert masked(model) == list(PADDING)


def test_a_model_without_padding_gets_no_mask(checkpoint, log):
    with engine(checkpoint(1000, 1000, 1000)) as llm:
        (worker,) = (
            llm.collective_rpc(lambda w: w) if V1 else [llm.llm_engine.driver_worker]
        )
        assert worker.model_runner.masked_token_ids is None
    assert not log("vocab_limit=")


def test_image_codes_stay(checkpoint, log):
    model = checkpoint(21000, 21000, 1000)
    assert masked(model, vocab_limit="tokenizer") == list(range(1000, 21000))
    with engine(model) as llm:
        assert min(greedy(llm, count=2)) >= 1000
    assert len(log("masks nothing: 20000 of 21000 ids")) == 1


def test_equals_stock_wherever_stock_emits_no_padding(
    checkpoint, stock_python, tmp_path
):
    model = checkpoint(1032, 1032, 1000, loud=())
    prompts = [[1, first, 400] for first in range(300, 308)]
    jobs = [(model, prompts), (checkpoint(1000, 1032, 1000), [])]
    script, out = Path(__file__).with_name("stock.py"), tmp_path / "out.json"
    subprocess.run([*stock_python, script, json.dumps(jobs), out], check=True)
    version, (stock, mismatched) = json.loads(out.read_text())
    assert "+patched" not in version and mismatched == "AssertionError"

    with engine(model) as llm:
        ours = [greedy(llm, prompt) for prompt in prompts]
    clean = [ids != "TypeError" and max(ids) < 1000 for ids in stock]
    assert any(clean) and not all(clean)
    for theirs, mine in zip(stock, ours, strict=True):
        theirs = [] if theirs == "TypeError" else theirs
        end = next((n for n, i in enumerate(theirs) if i >= 1000), len(theirs))
        assert mine[:end] == theirs[:end] and max(mine) < 1000


@pytest.mark.once
class TestOption:
    @pytest.mark.v1
    def test_a_number_needs_no_tokenizer(self, padded):
        options = {"skip_tokenizer_init": True}
        assert masked(padded, vocab_limit=1010, **options) == list(range(1010, 1032))
        assert not masked(padded, vocab_limit=5000, **options)

    @pytest.mark.v1
    @pytest.mark.parametrize("option", ["skip_tokenizer_init", "tokens_only"])
    def test_an_engine_that_skips_its_tokenizer_still_masks(self, padded, option):
        assert masked(padded, **{option: True}) == list(PADDING)

    @pytest.mark.v1
    @pytest.mark.parametrize("skip", [False, True])
    def test_a_folder_without_a_tokenizer_masks_nothing(
        self, padded, tmp_path, skip, log
    ):
        shutil.copy(Path(padded, "config.json"), tmp_path)
        options = {"load_format": "dummy", "skip_tokenizer_init": skip}
        assert not masked(str(tmp_path), **options)
        assert len(log("masks nothing, as no tokenizer was found")) == 1
        with pytest.raises(ValueError, match="needs a tokenizer"):
            masked(str(tmp_path), vocab_limit="tokenizer", **options)

    @pytest.mark.v1
    def test_whispers_timestamps_stay(self, tmp_path, log):
        """Older checkpoints have no tokens for them."""
        AutoTokenizer.from_pretrained(WHISPER).save_pretrained(tmp_path)
        spec = json.loads((tmp_path / "tokenizer.json").read_text())
        spec["added_tokens"] = [t for t in spec["added_tokens"] if t["id"] < 50364]
        (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
        options = {"tokenizer": str(tmp_path), "max_num_batched_tokens": 2048}
        assert not masked(WHISPER, **options)
        assert len(log("masks nothing: 1501 of 51865 ids")) == 1
        # One of its tokens is spelled "".
        assert not masked(WHISPER, max_num_batched_tokens=2048)

    def test_eos_ids_stay(self, checkpoint):
        model = checkpoint(1032, 1032, 1000, eos_token_id=[EOS, 1020])
        assert set(PADDING) - set(masked(model)) == {1020}
        if V1:
            ids = masked(model, override_generation_config={"eos_token_id": 1021})
            assert set(PADDING) - set(ids) == {1020, 1021}

    @pytest.mark.v1
    def test_it_adds_to_masked_token_ids(self, padded):
        given = [7]
        assert masked(padded, masked_token_ids=given) == [7, *PADDING]
        assert given == [7]
        with pytest.raises(ValueError, match="together leave no token"):
            masked(padded, masked_token_ids=[*range(1000)])
        with pytest.raises(ValueError, match="masked_token_ids has all 1032 ids"):
            masked(padded, masked_token_ids=[*range(1032)], vocab_limit="off")

    @pytest.mark.parametrize("value", ["none", "", "1.5", 0, -1])
    def test_bad_values(self, padded, value):
        with pytest.raises(ValueError, match="vocab_limit must be 'auto'"):
            masked(padded, vocab_limit=value)

    def test_a_variable_sets_the_default(self, padded, monkeypatch):
        monkeypatch.setenv("VLLM_VOCAB_LIMIT", "1010")
        assert masked(padded) == list(range(1010, 1032))
        assert not masked(padded, vocab_limit="off")
        monkeypatch.setenv("VLLM_VOCAB_LIMIT", "none")
        with pytest.raises(ValueError, match="VLLM_VOCAB_LIMIT must be 'auto'"):
            masked(padded)

    @pytest.mark.parametrize(("text", "value"), [("1010", 1010), ("off", "off")])
    def test_the_flag(self, padded, text, value):
        parser = argparse.ArgumentParser()
        if V1:
            from vllm.utils.argparse_utils import FlexibleArgumentParser

            parser = FlexibleArgumentParser()
        flags = ["--model", padded, "--vocab-limit", text]
        args = EngineArgs.from_cli_args(
            EngineArgs.add_cli_args(parser).parse_args(flags)
        )
        config = args.create_model_config() if V1 else args.create_engine_configs()[0]
        assert config.vocab_limit == value
