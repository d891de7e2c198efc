# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A draft model whose vocabulary differs from the target's only in padding."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer, LlamaConfig

from vllm.config import LoadConfig, ModelConfig, ParallelConfig, SpeculativeConfig
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import (
    AutoRegressiveSpeculator,
    StandaloneARSpeculator,
)
from vllm.vocab.v1.config.draft_size import resize_draft
from vllm.vocab.v1.config.model_size import fit_vocab_sizes

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
OTHER_TOKENIZER = "EleutherAI/pythia-70m"
TOKENS = 49152

pytestmark = pytest.mark.skip_global_cleanup


def save_config(folder, rows: int, tokenizer: str = TOKENIZER) -> str:
    config = LlamaConfig(architectures=["LlamaForCausalLM"], vocab_size=rows)
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    return str(folder)


def draft_config(target: str, draft: str) -> ModelConfig:
    """The draft's config as `VllmConfig` leaves it, on any platform."""
    model_config = ModelConfig(target)
    spec = SpeculativeConfig(
        method="draft_model",
        model=draft,
        num_speculative_tokens=2,
        target_model_config=model_config,
        target_parallel_config=ParallelConfig(),
    )
    fit_vocab_sizes(
        SimpleNamespace(
            model_config=model_config,
            speculative_config=spec,
            load_config=LoadConfig(load_format="dummy"),
        )
    )
    resize_draft(spec)
    spec.verify_equal_vocab_size_if_draft_model()
    return spec.draft_model_config


@pytest.mark.parametrize("draft_rows", [TOKENS, TOKENS + 128])
def test_the_draft_gets_the_targets_size(tmp_path, monkeypatch, draft_rows):
    target = save_config(tmp_path / "target", TOKENS + 64)
    config = draft_config(target, save_config(tmp_path / "draft", draft_rows))
    assert config.get_vocab_size() == TOKENS + 64

    # It never proposes padding, for which it may have no trained row.
    monkeypatch.setattr(
        AutoRegressiveSpeculator,
        "compute_draft_logits",
        lambda *_: torch.zeros(1, TOKENS + 64),
    )
    speculator = object.__new__(StandaloneARSpeculator)
    speculator.draft_model_config = config
    (logits,) = speculator.compute_draft_logits(torch.empty(1, 1), 0)
    assert logits[:TOKENS].isfinite().all() and logits[TOKENS:].isneginf().all()


def test_another_tokenizer_is_still_refused(tmp_path):
    target = save_config(tmp_path / "target", TOKENS + 64)
    draft = save_config(tmp_path / "draft", 50304, OTHER_TOKENIZER)
    with pytest.raises(ValueError, match="different tokenizers"):
        draft_config(target, draft)


def test_rows_that_may_be_trained_are_refused(tmp_path):
    target = save_config(tmp_path / "target", TOKENS + 1501)
    with pytest.raises(ValueError, match="not known to be padding"):
        draft_config(target, save_config(tmp_path / "draft", TOKENS))
