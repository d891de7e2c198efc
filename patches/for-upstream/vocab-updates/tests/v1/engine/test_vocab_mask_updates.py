# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The vocabulary mask follows the tokenizer of updated weights."""

import pytest
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 49152
PADDING = list(range(TOKENS, TOKENS + 128))

pytestmark = pytest.mark.skip_global_cleanup


def tokenizer_with(*added: str):
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.add_tokens(list(added))
    return tokenizer


def save_model(folder, *added: str) -> str:
    config = LlamaConfig(
        vocab_size=TOKENS + len(PADDING),
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer_with(*added).save_pretrained(folder)
    return str(folder)


def text_of(llm, token_id: int) -> str:
    params = SamplingParams(max_tokens=1, allowed_token_ids=[token_id])
    return llm.generate("Hi", params)[0].outputs[0].text


@pytest.fixture(scope="module")
def llm(vllm_runner, tmp_path_factory):
    with vllm_runner(
        save_model(tmp_path_factory.mktemp("base")),
        enforce_eager=True,
        max_model_len=128,
        kv_cache_memory_bytes=64 << 20,
    ) as runner:
        yield runner.llm


def test_a_reload_follows_the_folders_tokenizer(llm, tmp_path):
    grown = save_model(tmp_path / "grown", "<tool>")
    llm.collective_rpc("reload_weights", kwargs={"weights_path": grown})
    assert text_of(llm, TOKENS) == "<tool>"
    assert llm.get_masked_token_ids() == PADDING[1:]

    plain = save_model(tmp_path / "plain")
    llm.collective_rpc("reload_weights", kwargs={"weights_path": plain})
    assert llm.get_masked_token_ids() == PADDING
    with pytest.raises(VLLMValidationError, match="vocab_limit"):
        text_of(llm, TOKENS)


def test_a_row_that_changes_without_a_tokenizer_is_unmasked(llm, tmp_path):
    folder = save_model(tmp_path)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
    model = LlamaForCausalLM.from_pretrained(folder)
    model.lm_head.weight.data[TOKENS] += 1
    model.save_pretrained(tmp_path / "trained")
    trained = {"weights_path": str(tmp_path / "trained")}
    llm.collective_rpc("reload_weights", kwargs=trained)
    assert llm.get_masked_token_ids() == PADDING[1:]


def test_a_trainer_sends_its_tokenizer(llm):
    llm.update_vocab_mask(tokenizer_with("<a>", "<b>"))
    assert llm.get_masked_token_ids() == PADDING[2:]
    assert text_of(llm, TOKENS + 1) == "<b>"
