"""Each way in which peft saves rows of the embedding or the head, and its logprobs."""

import itertools
import tempfile
import warnings
from dataclasses import dataclass

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from adapters import LORA
from checkpoints import with_added_tokens
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

ROWS = LORA | {"max_logprobs": -1}
"""An engine's options for adapters with a few rows of their own."""
ROOM = ROWS | {"lora_extra_vocab_size": 8, "max_lora_whole_embeddings": 2}
ROOM.pop("enable_lora_embedding_modules", None)  # The others imply it.
NEW = [1000, 1001]
PROMPT = [1, 300, 1000, 500, 1001, 600]
KINDS = {
    "resize": {},
    "LoRA on the embedding": {"target_modules": ["q_proj", "embed_tokens"]},
    "LoRA on the head": {"target_modules": ["q_proj", "lm_head"]},
    "LoRA on both": {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
    "tokens": {"trainable_token_indices": [300, *NEW]},
    "other tokens in the head": {
        "trainable_token_indices": {"embed_tokens": NEW, "lm_head": [1001, 7]}
    },
    "tokens, and LoRA on the head": {
        "trainable_token_indices": NEW,
        "target_modules": ["q_proj", "lm_head"],
    },
    "whole head": {"modules_to_save": ["lm_head"]},
    "whole embedding": {"modules_to_save": ["embed_tokens"]},
    "both whole": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "whole and tied": {
        "modules_to_save": ["embed_tokens"],
        "ensure_weight_tying": True,
    },
    "as TRL": {
        "trainable_token_indices": {"embed_tokens": NEW},
        "modules_to_save": ["lm_head"],
    },
}
_ids = itertools.count(5000)


@dataclass
class Saved:
    request: LoRARequest
    model: PeftModel
    """The adapter as peft loads it again."""


def _load(base, rows):
    model = AutoModelForCausalLM.from_pretrained(base)
    if rows:
        model.resize_token_embeddings(rows)
    return model


def save_kind(folder, base, rows=1002, tokenizer=True, seed=0, **config):
    """An adapter with two new tokens, in which all that is trainable has moved.

    The model is first resized to `rows`, and the new tokens get rows of their own.
    """
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = _load(base, rows)
        if rows:
            for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
                layer.weight[NEW] += torch.randn(2, layer.weight.shape[1]) * 0.1
        config = {"r": 8, "lora_alpha": 8, "target_modules": ["q_proj"]} | config
        model = get_peft_model(model, LoraConfig(**config))
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                size = 0.02 if "lora_embedding" in name else 0.05
                parameter += torch.randn_like(parameter) * size
        model.save_pretrained(folder)
        if tokenizer:
            with_added_tokens(1000, "<cat>", "<dog>").save_pretrained(folder)
        loaded = PeftModel.from_pretrained(_load(base, rows), folder).eval()
    lora_id = next(_ids)
    return Saved(LoRARequest(f"adapter-{lora_id}", lora_id, str(folder)), loaded)


def sample(llm, adapters, prompts=None, count=2):
    """A completion for each adapter, or None for the model, with all its logprobs."""
    params = SamplingParams(
        max_tokens=count, temperature=0, ignore_eos=True, logprobs=-1
    )
    requests = [adapter and adapter.request for adapter in adapters]
    prompts = prompts or [PROMPT] * len(adapters)
    results = llm.generate(prompts, params, lora_request=requests)
    return [result.outputs[0] for result in results]


def distance(adapter, output, prompt=PROMPT, steps=slice(None), tokens=1002):
    """The most by which any token's logprob differs from peft's, at any step."""
    assert output.finish_reason == "length", output.stop_reason
    ours = [[step[i].logprob for i in range(tokens)] for step in output.logprobs]
    with torch.no_grad():
        logits = adapter.model(torch.tensor([[*prompt, *output.token_ids[:-1]]])).logits
    theirs = logits[0, -len(ours) :, :tokens].log_softmax(-1)
    return (torch.tensor(ours) - theirs)[steps].abs().max().item()


def check_like_peft(llm, base, adapters, prompt=PROMPT, count=2):
    """Run the adapters together with the model and a plain LoRA, and compare all."""
    old_prompt = [min(token, 999) for token in prompt]
    with tempfile.TemporaryDirectory() as folder:
        plain = save_kind(folder, base, rows=None, tokenizer=False)
        everyone = [adapters[0], None, plain, *adapters[1:]]
        prompts = [prompt, old_prompt, old_prompt, *[prompt] * len(adapters[1:])]
        first, bare, own, *rest = sample(llm, everyone, prompts, count)
    rounding = distance(plain, own, old_prompt, tokens=1000)
    assert rounding < 0.2
    distances = [
        distance(a, o, prompt) for a, o in zip(adapters, [first, *rest], strict=True)
    ]
    with plain.model.disable_adapter():
        distances.append(distance(plain, bare, old_prompt, tokens=1000))
    # The largest of thousands of rounding errors varies by about this factor.
    assert max(distances) < 2 * rounding, (rounding, distances)
