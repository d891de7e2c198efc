# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The checkpoint's rows decide the vocabulary size, whatever the config says."""

import shutil

import pytest
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 49152


def save_model(folder, *, stated: int, rows: int, added: int = 0) -> str:
    """A tiny Llama whose config has the `stated` size, with `added` new tokens."""
    config = LlamaConfig(
        vocab_size=rows,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    config.vocab_size, config.architectures = stated, ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.add_tokens([f"<new{n}>" for n in range(added)])
    tokenizer.save_pretrained(folder)
    return str(folder)


def vocab_size(model: str, **options) -> int:
    config = EngineArgs(model, **options).create_engine_config()
    return config.model_config.get_vocab_size()


@pytest.mark.parametrize("stated", [TOKENS, TOKENS + 128])
def test_size_follows_the_rows(tmp_path, stated):
    model = save_model(tmp_path, stated=stated, rows=TOKENS + 64)
    assert vocab_size(model) == TOKENS + 64
    assert vocab_size(model, load_format="dummy") == stated


def test_an_old_copy_beside_the_weights_does_not_count(tmp_path):
    model = save_model(tmp_path / "new", stated=TOKENS, rows=TOKENS)
    save_model(tmp_path / "old", stated=TOKENS, rows=TOKENS + 64)
    for name in ("a", "z"):
        shutil.copy(tmp_path / "old/model.safetensors", f"{model}/{name}.safetensors")
    assert vocab_size(model) == TOKENS


def test_added_tokens(vllm_runner, tmp_path):
    model = save_model(tmp_path, stated=TOKENS, rows=TOKENS + 2, added=2)
    params = SamplingParams(max_tokens=1, allowed_token_ids=[TOKENS + 1])
    with vllm_runner(
        model, enforce_eager=True, max_model_len=128, kv_cache_memory_bytes=64 << 20
    ) as runner:
        assert runner.llm.generate("<new0>", params)[0].outputs[0].text == "<new1>"
