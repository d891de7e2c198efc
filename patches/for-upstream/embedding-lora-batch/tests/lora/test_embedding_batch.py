# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Two adapters of the embedding in one batch, on the Transformers backend."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

from vllm import SamplingParams
from vllm.lora.request import LoRARequest

ROWS = 1024
OPTIONS = {
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "enable_lora": True,
    "enable_lora_embedding_modules": True,
    "max_loras": 2,
    "max_lora_rank": 8,
    "enforce_eager": True,
    "max_model_len": 128,
    "kv_cache_memory_bytes": 64 << 20,
}

pytestmark = pytest.mark.skip_global_cleanup


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=ROWS,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.1,
    )
    folder = tmp_path_factory.mktemp("base")
    LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def test_an_adapter_need_not_come_first(vllm_runner, base, tmp_path):
    adapters = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        config = LoraConfig(target_modules=["embed_tokens"], init_lora_weights=False)
        model = get_peft_model(LlamaForCausalLM.from_pretrained(base), config)
        model.save_pretrained(folder := str(tmp_path / str(seed)))
        adapters.append(LoRARequest(str(seed), seed, folder))
    prompt = {"prompt_token_ids": [5, 6, 7]}
    params = SamplingParams(temperature=0, max_tokens=2)
    with vllm_runner(base, model_impl="transformers", **OPTIONS) as runner:
        (alone,) = runner.llm.generate(prompt, params, lora_request=adapters[1])
        _, second = runner.llm.generate([prompt] * 2, params, lora_request=adapters)
    assert second.outputs[0].token_ids == alone.outputs[0].token_ids
