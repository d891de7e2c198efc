"""LoRA adapters for the tiny checkpoints, as peft saves them."""

import itertools
import shutil
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest

# Before 0.35.0 there is no such option, and an adapter's head always applies.
HEAD_IS_OPTIONAL = hasattr(EngineArgs, "enable_lora_embedding_modules")
LORA = {"enable_lora": True, "max_loras": 3, "max_lora_rank": 8, "dtype": "bfloat16"}
if HEAD_IS_OPTIONAL:
    LORA["enable_lora_embedding_modules"] = True
WEIGHTS = "adapter_model.safetensors"
LAYERS = {"targets": ("q_proj", "v_proj"), "init_lora_weights": False}
LONG_PROMPT = list(range(400, 470))
"""It fills blocks of the prefix cache."""
_ids = itertools.count(1)


def save_adapter(
    folder, base, tokenizer=None, *, favours=(), rows=None, targets=("lm_head",), **peft
):
    """Returns its `LoRARequest`. The head gives the `favours` ids huge scores.

    Their sign depends on the input, so the ids come in pairs of opposite signs.
    """
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    config = LoraConfig(r=8, lora_alpha=8, target_modules=list(targets), **peft)
    model = get_peft_model(model, config)
    for position, token_id in enumerate(favours):
        head = model.base_model.model.lm_head.lora_B.default.weight.data
        head[token_id] = 0
        head[token_id, position // 2 % 8] = 1000 * (-1) ** position
    model.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    lora_id = next(_ids)
    return LoRARequest(f"adapter-{lora_id}", lora_id, str(folder))


def copy_adapter(source, folder, factor=1):
    """Returns the `LoRARequest` of a copy that adds `factor` times as much."""
    shutil.copytree(source.lora_path, folder, dirs_exist_ok=True)
    tensors = load_file(Path(source.lora_path, WEIGHTS))
    scaled = {k: t * factor if "lora_B" in k else t for k, t in tensors.items()}
    save_file(scaled, Path(folder, WEIGHTS))
    lora_id = next(_ids)
    return LoRARequest(f"adapter-{lora_id}", lora_id, str(folder))


def run_across(llm, adapter, change, count=6):
    """The ids that a request had when `change` was called, and its completion."""
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    engine, before = llm.llm_engine, None
    prompt = {"prompt_token_ids": LONG_PROMPT}
    engine.add_request("across", prompt, params, lora_request=adapter)
    while engine.has_unfinished_requests():
        for result in engine.step():
            (output,) = result.outputs
            if before is None and output.token_ids:
                before = list(output.token_ids)
                change()
    return before, output
