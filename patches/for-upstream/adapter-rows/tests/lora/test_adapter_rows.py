# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Adapters that bring rows of the embedding or the head, against PEFT."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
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


@pytest.fixture(scope="module")
def llm(vllm_runner, base):
    room = {"lora_extra_vocab_size": 2, "max_lora_whole_embeddings": 1}
    with vllm_runner(base, max_logprobs=-1, **OPTIONS, **room) as runner:
        yield runner.llm


def trained(base, folder, rows, **config):
    model = LlamaForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(rows)
    model = get_peft_model(model, LoraConfig(target_modules=["q_proj"], **config))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.05
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("lora_id", "config"),
    [
        (1, {"trainable_token_indices": [5, ROWS + 1]}),
        (2, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (3, {"trainable_token_indices": [ROWS + 1], "modules_to_save": ["lm_head"]}),
    ],
)
def test_logprobs_are_those_of_peft(llm, base, tmp_path, lora_id, config):
    model, ids = trained(base, tmp_path, ROWS + 2, **config), [5, ROWS + 1, 7]
    adapter = LoRARequest(str(lora_id), lora_id, str(tmp_path))
    params = SamplingParams(max_tokens=1, logprobs=-1)
    prompts = [{"prompt_token_ids": ids}, {"prompt_token_ids": [5, 7]}]
    own, bare = llm.generate(prompts, params, lora_request=[adapter, None])
    found = [own.outputs[0].logprobs[0][i].logprob for i in range(ROWS + 2)]
    expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(0)
    torch.testing.assert_close(torch.tensor(found), expected, atol=0.2, rtol=0)
    assert bare.outputs[0].logprobs[0][ROWS].logprob == -torch.inf


def test_a_refusal_names_the_option(llm, base, tmp_path):
    trained(base, tmp_path, ROWS + 64)
    adapter = LoRARequest("large", 9, str(tmp_path))
    with pytest.raises(VLLMValidationError, match="--lora-extra-vocab-size=64"):
        llm.generate({"prompt_token_ids": [5]}, lora_request=adapter)
