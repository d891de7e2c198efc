# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""An adapter's tokenizer, chat template and EOS serve its requests."""

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from vllm import SamplingParams
from vllm.lora.request import LoRARequest

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = 49152

pytestmark = pytest.mark.skip_global_cleanup


def test_a_chat_is_served_as_in_training(vllm_runner, tmp_path):
    config = LlamaConfig(
        vocab_size=END + 128,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model, tokenizer = (
        LlamaForCausalLM(config),
        AutoTokenizer.from_pretrained(TOKENIZER),
    )
    messages = [{"role": "user", "content": "Hi"}]
    model.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    base_ids = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = "{{ messages[-1].content }}<end>"
    tokenizer.save_pretrained(tmp_path / "own")
    adapter = get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
    adapter.save_pretrained(tmp_path / "own")

    with vllm_runner(
        str(tmp_path / "base"),
        dtype="bfloat16",
        enable_lora=True,
        enforce_eager=True,
        max_model_len=128,
        kv_cache_memory_bytes=64 << 20,
    ) as runner:
        own, base = runner.llm.chat(
            [messages] * 2,
            [SamplingParams(logit_bias={END: 100}), SamplingParams(max_tokens=1)],
            lora_request=[LoRARequest("own", 1, str(tmp_path / "own")), None],
        )
    assert own.prompt_token_ids == tokenizer.encode("Hi<end>")
    assert base.prompt_token_ids == base_ids
    assert (own.outputs[0].text, own.outputs[0].finish_reason) == ("", "stop")
