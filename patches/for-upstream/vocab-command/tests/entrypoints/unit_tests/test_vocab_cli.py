# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`vllm vocab`."""

import json
import logging
import sys

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer, LlamaConfig

from vllm.entrypoints.cli.main import main

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 49152
TENSORS = ["model.embed_tokens.weight", "lm_head.weight"]

pytestmark = pytest.mark.skip_global_cleanup


def save_model(folder, *, stated: int, rows: int, added=()) -> None:
    LlamaConfig(vocab_size=stated).save_pretrained(folder)
    weights = {name: torch.zeros(rows, 1) for name in TENSORS}
    save_file(weights, folder / "model.safetensors")
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.add_tokens(list(added))
    tokenizer.save_pretrained(folder)


@pytest.fixture
def vocab(monkeypatch, capsys):
    """Runs the command, and returns its exit status, stdout and stderr."""
    # The command points the log at stderr, which must not outlast the test.
    monkeypatch.setattr(logging.getLogger("vllm"), "handlers", [])

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["vllm", "vocab", *map(str, args)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


def test_a_config_that_was_left_behind(vocab, tmp_path):
    save_model(tmp_path, stated=TOKENS, rows=TOKENS + 64, added=["<tool>"])
    status, out, _ = vocab(tmp_path, "--json")
    assert status == 0
    report = json.loads(out)
    assert report["config_vocab_size"] == TOKENS
    assert report["checkpoint_rows"] == dict.fromkeys(TENSORS, TOKENS + 64)
    assert report["tokenizer_size"] == TOKENS + 1
    assert report["masked_token_ids"] == list(range(TOKENS + 1, TOKENS + 64))
    assert report["config_edit"] == {"vocab_size": TOKENS + 64}


def test_a_model_that_the_engine_would_refuse(vocab, tmp_path):
    save_model(tmp_path, stated=TOKENS + 1, rows=TOKENS, added=["<tool>"])
    status, out, _ = vocab(tmp_path)
    assert status == 1 and "'<tool>'" in out


def test_a_folder_without_a_model(vocab, tmp_path):
    status, out, err = vocab(tmp_path)
    assert (status, out) == (2, "") and f"Cannot report on {tmp_path}" in err
