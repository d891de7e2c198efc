# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Tokens that an adapter's tokenizer adds on the base model's padding rows."""

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 49152
ROWS = TOKENS + 128

pytestmark = pytest.mark.skip_global_cleanup


def tiny_llama(rows: int) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=rows,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    return LlamaForCausalLM(config)


def save_adapter(folder, lora_id: int, *, rows: int = ROWS, added=()) -> LoRARequest:
    config = LoraConfig(r=8, target_modules=["q_proj", "lm_head"])
    adapter = get_peft_model(tiny_llama(rows), config)
    adapter.save_pretrained(folder, save_embedding_layers=False)
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.add_tokens(list(added))
    tokenizer.save_pretrained(folder)
    return LoRARequest(f"adapter-{lora_id}", lora_id, str(folder))


@pytest.fixture(scope="module")
def llm(vllm_runner, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tiny_llama(ROWS).save_pretrained(folder)
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    with vllm_runner(
        str(folder),
        dtype="bfloat16",
        enable_lora=True,
        enable_lora_embedding_modules=True,
        max_loras=2,
        max_lora_rank=8,
        enforce_eager=True,
        max_model_len=128,
        kv_cache_memory_bytes=64 << 20,
    ) as runner:
        yield runner.llm


def test_added_tokens_are_for_their_adapter_alone(llm, tmp_path):
    pets = save_adapter(tmp_path / "pets", 1, added=["<cat>"])
    plain = save_adapter(tmp_path / "plain", 2)
    # Each request may have the new id or 77, and is pushed away from 77.
    params = SamplingParams(
        max_tokens=2, allowed_token_ids=[77, TOKENS], logit_bias={77: -100}
    )
    results = llm.generate(["Hi"] * 3, params, lora_request=[pets, plain, None])
    own, *others = (result.outputs[0] for result in results)
    assert own.text == "<cat><cat>"
    assert [list(output.token_ids) for output in others] == [[77, 77]] * 2


def test_an_adapter_that_lacks_only_padding_is_served(llm, tmp_path):
    """That is what `resize_token_embeddings(len(tokenizer))` leaves."""
    adapter = save_adapter(tmp_path, 3, rows=TOKENS + 1, added=["<dog>"])
    params = SamplingParams(max_tokens=1, allowed_token_ids=[TOKENS])
    (result,) = llm.generate("Hi", params, lora_request=adapter)
    assert result.outputs[0].text == "<dog>"


def test_an_adapter_with_more_rows_is_refused(llm, tmp_path):
    adapter = save_adapter(tmp_path, 4, rows=ROWS + 64)
    with pytest.raises(VLLMValidationError, match=f"{ROWS + 64}.*{ROWS} rows.*merge"):
        llm.generate("Hi", lora_request=adapter)
    (result,) = llm.generate("Hi", SamplingParams(max_tokens=1))
    assert len(result.outputs[0].token_ids) == 1
