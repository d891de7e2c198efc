"""Sizes are given as config / checkpoint rows / tokens."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from transformers import LlamaConfig, LlavaConfig

from checkpoints import (
    EMBEDDING,
    HEAD,
    llama_config,
    make_tokenizer,
    make_weights,
    reference_greedy,
    save_architecture,
)
from engines import (
    PROMPT,
    RELEASE,
    V1,
    Refusal,
    engine,
    engine_config,
    generate,
    greedy,
)
from scenarios import PADDING, WEIGHTS

LAYOUTS = ["safetensors", "sharded", "bin", "sharded-bin", "legacy-bin"]
EXPECTED = reference_greedy(WEIGHTS, PROMPT, 8, PADDING)


def vocab_size(model, **options):
    return engine_config(model, **options).model_config.get_vocab_size()


def test_more_rows_than_the_config_says(checkpoint, log):
    with engine(checkpoint(1000, 1032, 1000)) as llm:
        assert greedy(llm) == EXPECTED
    (warning,) = log("Vocabulary sizes differ")
    assert "says 1000" in warning and "1032 rows" in warning and "1000 ids" in warning


def test_added_tokens_work_both_ways(checkpoint):
    prompt = [*PROMPT, 1031]
    with engine(checkpoint(1000, 1032, 1032, loud=PADDING)) as llm:
        ids = greedy(llm, prompt)
    assert ids == reference_greedy(WEIGHTS, prompt, 8) and max(ids) >= 1000


@pytest.mark.once
class TestLoading:
    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_fewer_rows_than_the_config_says(self, checkpoint, layout):
        with engine(checkpoint(1064, 1032, 1000, layout=layout)) as llm:
            assert greedy(llm) == EXPECTED

    @pytest.mark.parametrize("layout", ["safetensors", "bin"])
    def test_tied(self, checkpoint, layout):
        tied = WEIGHTS | {HEAD: WEIGHTS[EMBEDDING]}
        with engine(checkpoint(1000, 1032, 1032, tied=True, layout=layout)) as llm:
            prompt = [*PROMPT, 1031]
            assert greedy(llm, prompt) == reference_greedy(tied, prompt, 8)

    @pytest.mark.parametrize("model_type", ["gpt_neox", "gpt2", "qwen2", "phi", "opt"])
    def test_other_architectures(self, tmp_path, monkeypatch, model_type):
        if model_type == "phi":  # 0.34.0 changes its class, which another test needs.
            monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
        model = save_architecture(tmp_path, model_type)
        prompt = [*PROMPT, 1031]
        expected = int(model(torch.tensor([prompt])).logits[0, -1].argmax())
        model.config.vocab_size = 1000
        model.config.save_pretrained(tmp_path)
        with engine(str(tmp_path)) as llm:
            assert greedy(llm, prompt, 1) == [expected]

    def test_tokens_without_rows(self, checkpoint, log):
        model = checkpoint(1034, 1032, 1034, pad_token_id=1033)
        tokens = make_tokenizer(1034).convert_ids_to_tokens([1032, 1033])
        with pytest.raises(ValueError) as refusal:
            engine_config(model)
        for part in (*map(repr, tokens), "1032-1033", '"vocab_size": 1032'):
            assert part in str(refusal.value)

        remedy = {"hf_overrides": {"vocab_size": 1032}}
        if not V1:  # It has no hf_overrides, so config.json is edited.
            model, remedy = checkpoint(1032, 1032, 1034), {}
        with engine(model, **remedy) as llm:
            assert len(greedy(llm)) == 8
            with pytest.raises(Refusal, match=f"1033.*{tokens[1]!r}"):
                generate(llm, [*PROMPT, 1033])
        assert len(log("Tokens from id 1032 on have no row")) == 1

    def test_a_tokenizer_larger_than_config_and_rows(self, checkpoint, log):
        with engine(checkpoint(1000, 1000, 1002)) as llm:
            token = llm.get_tokenizer().convert_ids_to_tokens(1001)
            with pytest.raises(Refusal, match=repr(token)):
                generate(llm, [*PROMPT, 1001])
            assert len(greedy(llm)) == 8
        assert len(log("the tokenizer has 1002 ids")) == 1

    @pytest.mark.parametrize(("rows", "head_rows"), [(1032, 1008), (1008, 1032)])
    def test_head_and_embedding_differ_in_padding(self, checkpoint, rows, head_rows):
        model = checkpoint(1032, rows, 1000, head_rows=head_rows, loud=PADDING)
        with engine(model, vocab_limit="off") as llm:
            assert llm.llm_engine.model_config.get_vocab_size() == 1008
            weights = make_weights(rows, head_rows, PADDING)
            assert greedy(llm) == reference_greedy(weights, PROMPT, 8)

    @pytest.mark.parametrize(
        ("rows", "head_rows", "layout", "tensor"),
        [(1032, 1000, "safetensors", "lm_head"), (1000, 1032, "bin", "embed_tokens")],
    )
    def test_head_and_embedding_differ_in_tokens(
        self, checkpoint, rows, head_rows, layout, tensor
    ):
        model = checkpoint(1032, rows, 1032, head_rows=head_rows, layout=layout)
        if (RELEASE, tensor) == ("0.34.0", "embed_tokens"):  # Its Llama gives no name.
            tensor = "VocabParallelEmbedding"
        message = (
            rf"{tensor} has shape \(1000, 128\), but the model needs \(1032, 128\)"
        )
        with pytest.raises(ValueError, match=message), engine(model):
            pass

    def test_dummy_weights_follow_the_config(self, checkpoint):
        assert vocab_size(checkpoint(1000, 1032, 1000), load_format="dummy") == 1000

    @pytest.mark.v1
    def test_without_a_tokenizer(self, checkpoint):
        assert (
            vocab_size(checkpoint(1000, 1032, 1000), skip_tokenizer_init=True) == 1032
        )

    @pytest.mark.parametrize("key", ["padded_vocab_size", "speechlm_output_vocab_size"])
    def test_a_config_with_its_own_padding_is_left_alone(self, checkpoint, key):
        model = checkpoint(1000, 1032, 1000, **{key: 1032})
        assert vocab_size(model) == 1000

    @pytest.mark.v1
    def test_the_remedy_for_a_nested_config(self, tmp_path):
        text = llama_config(1034).to_dict()
        LlavaConfig(
            text_config=text, architectures=["LlavaForConditionalGeneration"]
        ).save_pretrained(tmp_path)
        make_tokenizer(1034).save_pretrained(tmp_path)
        weights = {f"language_model.{name}": WEIGHTS[name] for name in WEIGHTS}
        save_file(weights, tmp_path / "model.safetensors")
        with pytest.raises(ValueError, match='1032 in .*, under "text_config"'):
            engine_config(str(tmp_path))

    @pytest.mark.v1
    def test_a_config_that_derives_its_size(self, checkpoint):
        def derive(config):
            config.__class__ = Derived
            return config

        class Derived(LlamaConfig):
            vocab_size = property(lambda self: 1000)

        assert vocab_size(checkpoint(1000, 1000, 1000), hf_overrides=derive) == 1000
        with pytest.raises(ValueError, match="=1032, but Derived derives 1000"):
            vocab_size(checkpoint(1000, 1032, 1000), hf_overrides=derive)

    @pytest.mark.v1
    def test_a_wrapper_whose_size_is_its_text_configs(self, checkpoint):
        from vllm.transformers_utils.configs.kimi_k3 import KimiK3Config
        from vllm.vocab.v1.config.resize import set_vocab_size

        config = engine_config(checkpoint(1000, 1000, 1000)).model_config
        config.hf_config = KimiK3Config(text_config={"vocab_size": 1000})
        config.hf_text_config = config.hf_config.text_config
        set_vocab_size(config, 1032)
        assert config.get_vocab_size() == config.hf_config.vocab_size == 1032

    def test_a_file_outside_the_index_is_not_consulted(self, checkpoint):
        model = checkpoint(1000, 1032, 1000, layout="sharded", seed=1)
        save_file(make_weights(1016), f"{model}/old.safetensors")
        assert vocab_size(model) == 1032

    @pytest.mark.v1
    def test_a_model_on_the_hub(self, tmp_path):
        options = {"hf_overrides": {"vocab_size": 50277}, "download_dir": str(tmp_path)}
        assert vocab_size("EleutherAI/pythia-70m", **options) == 50304

    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(
        config=st.integers(990, 1010),
        rows=st.integers(990, 1010),
        tokens=st.integers(990, 1010),
        holes=st.sets(st.integers(980, 1010), max_size=6),
        layout=st.sampled_from(LAYOUTS),
        tied=st.booleans(),
    )
    def test_the_rules_hold_for_any_sizes(
        self, checkpoint, config, rows, tokens, holes, layout, tied
    ):
        has_token = set(range(tokens)) - holes
        model = checkpoint(
            config, rows, tokens, holes=sorted(holes), layout=layout, tied=tied
        )
        if has_token & set(range(rows, config)):
            with pytest.raises(ValueError, match=f"has only {rows} rows"):
                engine_config(model)
            return
        resolved = engine_config(model).model_config
        assert resolved.get_vocab_size() == rows
        assert set(resolved.masked_token_ids or ()) == set(range(rows)) - has_token


@settings(max_examples=4, derandomize=True, deadline=None, database=None)
@given(
    config=st.integers(900, 1100),
    tokens=st.integers(950, 1000),
    padding=st.integers(0, 70),
    holes=st.sets(st.integers(900, 999), min_size=1, max_size=20),
)
def test_any_sizes_that_load_give_transformers_tokens(
    checkpoint, config, tokens, padding, holes
):
    rows = tokens + padding
    tokenless = sorted({*holes, *range(tokens, rows)})
    with engine(checkpoint(config, rows, tokens, holes=sorted(holes))) as llm:
        weights = make_weights(rows, loud=tokenless)
        assert greedy(llm) == reference_greedy(weights, PROMPT, 8, tokenless)


@pytest.mark.v1
def test_a_draft_model_is_fitted_too(checkpoint, runner):
    def speculate(target, draft):
        options = {"method": "draft_model", "model": draft, "num_speculative_tokens": 2}
        return {"model": target, "speculative_config": options}

    stale, right = checkpoint(1000, 1032, 1000), checkpoint(1032, 1032, 1000)
    with pytest.raises(ValueError, match="same vocabulary size"):
        engine_config(**speculate(stale, checkpoint(1000, 1016, 1016)))
    with pytest.raises(ValueError, match="config.json of the draft model"):
        engine_config(
            **speculate(checkpoint(1034, 1034, 1034), checkpoint(1034, 1032, 1034))
        )
    if runner == "gpu":
        spec = engine_config(**speculate(right, stale)).speculative_config
        assert spec.draft_model_config.get_vocab_size() == 1032
        with engine(**speculate(stale, stale)) as llm:
            assert greedy(llm, count=4) == EXPECTED[:4]


@pytest.mark.once
@pytest.mark.v1
def test_an_update_never_makes_up_rows_that_can_be_sampled(padded):
    with engine(padded, vocab_limit="off") as llm:
        weights = list(make_weights(1000).items())
        with pytest.raises(ValueError, match="1000-1031 .* vocab_limit=1000"):
            llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
