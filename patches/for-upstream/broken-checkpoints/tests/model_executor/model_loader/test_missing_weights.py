# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A checkpoint that lacks a tensor is refused or reported, and never just served."""

import pytest
import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from vllm import SamplingParams

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = [1, 30, 40, 50]


@pytest.fixture
def save(tmp_path):
    """Saves a tiny model less these tensors, and gives the token that it predicts."""

    def save(*left_out, tied=False):
        torch.manual_seed(0)
        config = LlamaConfig(
            vocab_size=256,
            hidden_size=128,
            intermediate_size=128,
            num_hidden_layers=1,
            num_attention_heads=2,
            initializer_range=0.1,
            tie_word_embeddings=tied,
        )
        model = LlamaForCausalLM(config)
        model.save_pretrained(tmp_path)
        tensors = model.state_dict()
        kept = {name: tensors[name].clone() for name in tensors.keys() - left_out}
        save_file(kept, tmp_path / "model.safetensors")
        return int(model(torch.tensor([PROMPT])).logits[0, -1].argmax())

    return save


@pytest.fixture
def load(vllm_runner, tmp_path, monkeypatch):
    # In this process, the loader's own exception and warnings are seen.
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    return lambda **options: vllm_runner(
        str(tmp_path),
        dtype="float32",
        enforce_eager=True,
        max_model_len=128,
        kv_cache_memory_bytes=64 << 20,
        **{"skip_tokenizer_init": True} | options,
    )


def next_token(runner):
    params = SamplingParams(temperature=0, max_tokens=1)
    return runner.llm.generate([PROMPT], params)[0].outputs[0].token_ids[0]


def test_a_missing_head_is_refused(save, load):
    save(HEAD)
    with pytest.raises(ValueError, match="no lm_head.weight.*tie_word_embeddings"):
        load()


@pytest.mark.parametrize("left_out", [HEAD, EMBEDDING])
def test_either_of_two_tied_tensors_serves_as_both(save, load, caplog_vllm, left_out):
    expected = save(left_out, tied=True)
    with load() as runner:
        assert next_token(runner) == expected
    assert "has no weights for" not in caplog_vllm.text


def test_another_missing_layer_is_named(save, load, caplog_vllm):
    save("model.layers.0.mlp.down_proj.weight")
    with load():
        (warning,) = [m for m in caplog_vllm.messages if "has no weights for" in m]
    assert warning.endswith("model.layers.0.mlp.down_proj")


def test_a_pooling_model_needs_no_head(save, load):
    save(HEAD)
    pooling = {"runner": "pooling", "convert": "embed", "skip_tokenizer_init": False}
    with load(tokenizer_name=TOKENIZER, **pooling) as runner:
        (result,) = runner.llm.embed([PROMPT])
    assert len(result.outputs.embedding) == 128
