# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""An adapter that cannot be loaded fails its own requests, and no others."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM

from vllm import SamplingParams
from vllm.containment.v1.frontend.adapter_errors import load_error
from vllm.exceptions import RetryableRequestError, VLLMValidationError
from vllm.lora.request import LoRARequest

# Long enough to fill blocks of the prefix cache.
PROMPT = {"prompt_token_ids": list(range(10, 110))}

pytestmark = pytest.mark.skip_global_cleanup


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny model in `base`, and an adapter for it in `good`."""
    folder = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.1,
    )
    model = LlamaForCausalLM(config)
    model.save_pretrained(folder / "base")
    lora = LoraConfig(r=8, target_modules=["v_proj"], init_lora_weights=False)
    get_peft_model(model, lora).save_pretrained(folder / "good")
    return folder


@pytest.fixture(scope="module")
def llm(vllm_runner, folder):
    with vllm_runner(
        str(folder / "base"),
        skip_tokenizer_init=True,
        dtype="bfloat16",
        enable_lora=True,
        max_loras=2,
        max_lora_rank=8,
        enforce_eager=True,
        block_size=32,
        max_model_len=128,
        kv_cache_memory_bytes=64 << 20,
    ) as runner:
        yield runner.llm


def generate(llm, *adapters):
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    prompts = [PROMPT] * len(adapters)
    results = llm.generate(prompts, params, lora_request=list(adapters))
    return [result.outputs[0] for result in results]


@pytest.mark.parametrize(
    ("lora_id", "change", "cause"),
    [
        (2, {"r": 64}, "max_lora_rank"),
        (3, {"modules_to_save": ["norm"]}, "modules_to_save"),
    ],
)
def test_only_its_requests_fail(llm, folder, tmp_path, lora_id, change, cause):
    shutil.copytree(folder / "good", tmp_path, dirs_exist_ok=True)
    config = tmp_path / "adapter_config.json"
    right = config.read_text()
    config.write_text(json.dumps(json.loads(right) | change))
    good = LoRARequest("good", 1, str(folder / "good"))
    bad = LoRARequest(f"bad-{lora_id}", lora_id, str(tmp_path))

    base, failed, adapted = generate(llm, None, bad, good)
    assert failed.finish_reason == "error" and cause in failed.stop_reason
    assert base.finish_reason == adapted.finish_reason == "length"
    assert base.token_ids != adapted.token_ids

    # Once mended, it must not meet cached blocks that were computed without it.
    config.write_text(right)
    assert generate(llm, bad)[0].token_ids == adapted.token_ids


def test_new_weights_do_not_meet_old_blocks(llm, folder, tmp_path):
    def cached_tokens(**options):
        adapter = LoRARequest("changing", 4, str(tmp_path), **options)
        params = SamplingParams(max_tokens=1)
        return llm.generate(PROMPT, params, lora_request=adapter)[0].num_cached_tokens

    shutil.copytree(folder / "good", tmp_path, dirs_exist_ok=True)
    assert cached_tokens() == 0 < cached_tokens(load_inplace=True)
    weights = tmp_path / "adapter_model.safetensors"
    save_file({name: 2 * old for name, old in load_file(weights).items()}, weights)
    assert cached_tokens(load_inplace=True) == 0 < cached_tokens()


@pytest.mark.parametrize(
    ("cause", "kind"),
    [
        ("rank is too high", VLLMValidationError),
        ("CUDA out of memory", RetryableRequestError),
    ],
)
def test_the_load_route_blames_the_adapter_unless_memory_ran_out(cause, kind):
    error = load_error("bad", RuntimeError(cause))
    assert isinstance(error, kind) and f"'bad': {cause}" in str(error)
