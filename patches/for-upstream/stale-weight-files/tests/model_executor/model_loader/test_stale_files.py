# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""An old copy of the weights never replaces the current one."""

import pytest
import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from vllm import SamplingParams

HEAD, NORM = "lm_head.weight", "model.norm.weight"
PROMPT = [1, 30, 40, 50]


def make_model(seed):
    torch.manual_seed(seed)
    config = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=256,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.1,
    )
    return LlamaForCausalLM(config)


def predicted_by(model):
    return int(model(torch.tensor([PROMPT])).logits[0, -1].argmax())


@pytest.fixture
def served(vllm_runner, tmp_path, monkeypatch):
    """Gives the token that the engine predicts from a folder with these files."""
    # In this process, the loader's own exception and warnings are seen.
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")

    def served(files):
        make_model(0).config.save_pretrained(tmp_path)
        for name, tensors in files.items():
            save = torch.save if name.endswith(".bin") else save_file
            save(tensors, tmp_path / name)
        with vllm_runner(
            str(tmp_path),
            skip_tokenizer_init=True,
            dtype="float32",
            enforce_eager=True,
            max_model_len=128,
            kv_cache_memory_bytes=64 << 20,
        ) as runner:
            params = SamplingParams(temperature=0, max_tokens=1)
            return runner.llm.generate([PROMPT], params)[0].outputs[0].token_ids[0]

    return served


@pytest.mark.parametrize(
    ("name", "old_name"),
    [
        ("model.safetensors", "model_old.safetensors"),
        ("pytorch_model.bin", "pytorch_model_old.bin"),
    ],
)
def test_a_stale_file_is_ignored(served, caplog_vllm, name, old_name):
    current, old = make_model(0), make_model(1)
    files = {name: current.state_dict(), old_name: old.state_dict()}
    assert served(files) == predicted_by(current) != predicted_by(old)
    assert any("Ignoring" in m and old_name in m for m in caplog_vllm.messages)


def test_other_files_that_disagree_are_both_named(served):
    files = {f"{seed}.safetensors": make_model(seed).state_dict() for seed in (0, 1)}
    with pytest.raises(ValueError, match="0.safetensors and .*1.safetensors have diff"):
        served(files)


def test_shards_may_repeat_a_tensor(served):
    model = make_model(0)
    first = model.state_dict()
    second = {HEAD: first.pop(HEAD), NORM: first[NORM]}
    files = {"model.safetensors": first, "head.safetensors": second}
    assert served(files) == predicted_by(model)
