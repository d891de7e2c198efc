# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Rows that differ are accepted if they are padding, and are explained otherwise."""

import pytest
import torch
from safetensors.torch import load_file

from vllm import SamplingParams

from .test_checkpoint_vocab_size import TOKENS, save_model, vocab_size


def test_a_bin_checkpoint(tmp_path):
    model = save_model(tmp_path, stated=TOKENS, rows=TOKENS + 64)
    weights = tmp_path / "model.safetensors"
    torch.save(load_file(weights), tmp_path / "pytorch_model.bin")
    weights.unlink()
    assert vocab_size(model) == TOKENS + 64


def test_tokens_without_rows_are_named(tmp_path):
    model = save_model(tmp_path, stated=TOKENS + 2, rows=TOKENS, added=2)
    with pytest.raises(ValueError, match="<new0>.*<new1>"):
        vocab_size(model)
    assert vocab_size(model, hf_overrides={"vocab_size": TOKENS}) == TOKENS


def test_reloads(vllm_runner, tmp_path):
    model = save_model(tmp_path / "a", stated=TOKENS, rows=TOKENS + 64, added=2)
    padded = save_model(tmp_path / "b", stated=TOKENS, rows=TOKENS + 128, added=2)
    short = save_model(tmp_path / "c", stated=TOKENS, rows=TOKENS, added=2)
    params = SamplingParams(max_tokens=1, allowed_token_ids=[TOKENS + 1])
    with vllm_runner(
        model, enforce_eager=True, max_model_len=128, kv_cache_memory_bytes=64 << 20
    ) as runner:
        llm = runner.llm
        assert llm.generate("<new0>", params)[0].outputs[0].text == "<new1>"

        llm.collective_rpc("reload_weights", kwargs={"weights_path": padded})
        with pytest.raises(Exception, match=rf"has shape \({TOKENS}, 128\)"):
            llm.collective_rpc("reload_weights", kwargs={"weights_path": short})
        assert llm.generate("<new0>", params)[0].outputs[0].text == "<new1>"
