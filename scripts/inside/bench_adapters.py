"""One engine of `make bench SUITE=adapters`. It takes turns as `bench_engine.py` does.

It has LoRA for the embedding and the head, and none of our options. Both adapters have
rank 16 on `q_proj` and `v_proj`; one also has 64 rows of the embedding and the head.
"""

import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from bench_engine import PROMPT, TOKENS, engine_options, memory, take_turns
from extraction import MODEL
from vllm import LLM, SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest

RANK, OWN_IDS = 16, list(range(1000, 1064))


def save_adapter(llm: LLM, name: str, number: int) -> LoRARequest:
    """Written without peft, whose copy of the model would count as peak memory."""
    model, prefix = llm.model_config.hf_config, "base_model.model.model"
    width = model.hidden_size
    outputs = {"q_proj": width, "v_proj": model.num_key_value_heads * model.head_dim}
    config: dict[str, Any] = {"r": RANK, "lora_alpha": 1, "target_modules": [*outputs]}
    shapes = {}
    for layer in range(model.num_hidden_layers):
        for module, size in outputs.items():
            stem = f"{prefix}.layers.{layer}.self_attn.{module}"
            shapes[f"{stem}.lora_A.weight"] = RANK, width
            shapes[f"{stem}.lora_B.weight"] = size, RANK
    if name == "rows":  # The model is tied, so the head has them too.
        config["trainable_token_indices"] = OWN_IDS
        delta = f"{prefix}.embed_tokens.token_adapter.trainable_tokens_delta"
        shapes[delta] = len(OWN_IDS), width
    (folder := Path(name).resolve()).mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    tensors = {key: torch.randn(shape) / 100 for key, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return LoRARequest(name, number, str(folder))


def generate(llm: LLM, adapter: LoRARequest, batch: int) -> Iterator[float]:
    """Yields 0 after each step, and then the tokens per second."""
    engine, tokens = llm.llm_engine, dict[str, int]()
    params = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
    seconds, begin = 0.0, time.perf_counter()
    for number in range(batch):
        engine.add_request(str(number), PROMPT, params, lora_request=adapter)
    while engine.has_unfinished_requests():
        tokens |= {r.request_id: len(r.outputs[0].token_ids) for r in engine.step()}
        seconds += time.perf_counter() - begin
        yield 0
        begin = time.perf_counter()
    assert sum(tokens.values()) == batch * TOKENS, "A request has failed."
    yield batch * TOKENS / seconds


def main() -> None:
    options: dict[str, Any] = {"enable_lora": True, "max_loras": 2, "dtype": "bfloat16"}
    options |= {"max_num_seqs": 16, "max_num_batched_tokens": 256}
    if hasattr(EngineArgs, "enable_lora_embedding_modules"):
        options["enable_lora_embedding_modules"] = True
    llm = LLM(**engine_options(MODEL) | options)
    works: dict[str, Callable[[], Iterator[float]]] = {"memory": memory}
    for number, name in enumerate(("plain", "rows"), 1):
        adapter = save_adapter(llm, name, number)
        works |= {f"{name} {n}": partial(generate, llm, adapter, n) for n in (1, 16)}
    take_turns(works | {"first_token": works["plain 1"]})


if __name__ == "__main__":
    main()
