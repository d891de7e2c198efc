"""One engine of `make bench SUITE=gpu`, with upstream's defaults for speed.

So it has its core's own process, async scheduling, `torch.compile` and CUDA graphs.
Its arguments are a size, and "stock", "off" or "on" for jump-forward.

The model has a real one's shape, but not its weights: it always prefers the longest
token. So it spells forced text in about as few tokens as a trained model, where random
weights would spell it letter by letter, and flatter the jumps.
"""

import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from transformers import AutoTokenizer, LlamaConfig

from bench_engine import take_turns
from bench_jumps import STORY
from extraction import MODEL, SENTENCES, params, prompt
from orders import ORDER, check_order
from vllm import LLM, SamplingParams

SHAPES = {  # Qwen2.5's: the widths, then the layers and the two kinds of heads.
    "0.5B": (896, 4864, 24, 14, 2),
    "7B": (3584, 18944, 28, 28, 4),
}
PADDING, TOKENS = 128, 64
ORDERS = {"type": "array", "items": ORDER, "minItems": 3}
"""It outlasts `TOKENS`."""


def start_engine(size: str, mode: str) -> LLM:
    """An engine with a padded model, whose folder is the working directory."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(".")
    hidden, intermediate, layers, heads, kv_heads = SHAPES[size]
    LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=len(tokenizer) + PADDING,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        eos_token_id=tokenizer.eos_token_id,
    ).save_pretrained(".")
    llm = LLM(
        ".",
        load_format="dummy",
        dtype="bfloat16",
        max_model_len=256,
        max_num_seqs=256,
        kv_cache_memory_bytes=3 << 30,
        gpu_memory_utilization=0.25,
        # This model would choose the longest white space.
        structured_outputs_config={"disable_any_whitespace": True},
        **({"jump_forward": True} if mode == "on" else {}),
    )
    ids = [[token_id] for token_id in range(len(tokenizer))]
    lengths = list(map(len, tokenizer.batch_decode(ids, skip_special_tokens=True)))
    llm.apply_model(partial(prefer_long_tokens, lengths=lengths))
    assert mode == "stock" or len(llm.get_masked_token_ids()) == PADDING
    return llm


def prefer_long_tokens(model: Any, lengths: list[int]) -> None:
    """Make each token's score its length, through the first hidden feature."""
    embedding, head = model.model.embed_tokens.weight.data, model.lm_head.weight.data
    embedding[: len(lengths), 0] = 1000
    model.model.norm.weight.data.zero_()[0] = head.shape[1] ** -0.5
    head[: len(lengths), 0] = torch.tensor(lengths)


def generate(llm: LLM, requests: list[SamplingParams]) -> tuple[float, list[Any]]:
    """The seconds for the whole batch, with its prompts, and the completions."""
    sentences = (SENTENCES * len(requests))[: len(requests)]
    prompts = [prompt(f"As JSON: {each}") for each in sentences]
    begin = time.perf_counter()
    results = llm.generate(prompts, requests, use_tqdm=False)
    return time.perf_counter() - begin, [result.outputs[0] for result in results]


def speed(llm: LLM, *requests: SamplingParams) -> Iterator[float]:
    """Tokens per second."""
    seconds, outputs = generate(llm, list(requests))
    assert all(len(output.token_ids) == TOKENS for output in outputs), outputs
    yield TOKENS * len(outputs) / seconds


def extraction(llm: LLM, batch: int) -> Iterator[float]:
    """Seconds."""
    seconds, outputs = generate(llm, [params(ORDER)] * batch)
    for output in outputs:
        check_order(output.text)
    yield seconds


def main() -> None:
    if not torch.cuda.device_count():
        sys.exit("error: PyTorch sees no GPU. Choose another SUITE=.")
    size, mode = sys.argv[2:]
    llm = start_engine(size, mode)
    free = partial(SamplingParams, max_tokens=TOKENS, ignore_eos=True)
    plain, standard, ids = free(), params(ORDERS, TOKENS), list(range(1000, 1100))
    spec = {"name": "json_schema", "args": {"schema": ORDERS, "whitespace_pattern": ""}}
    orders = standard
    if mode != "stock":
        orders = SamplingParams(
            temperature=0, max_tokens=TOKENS, logits_processors=[spec]
        )
    batches = {
        "first_token": [plain],
        "plain 1": [plain],
        "plain 32": [plain] * 32,
        "plain 256": [plain] * 256,
        "one spec": [orders] + [plain] * 31,
        "json 32": [orders] * 32,
        "json 256": [orders] * 256,
        "standard 256": [standard] * 256,
        "bias 256": [free(logit_bias=dict.fromkeys(ids, -100))] * 256,
        "free text": [params(STORY, TOKENS)],
    }
    if mode != "stock":
        ban = free(logits_processors=[{"name": "ban_tokens", "args": {"ids": ids}}])
        ngram = {"name": "no_repeat_ngram", "args": {"size": 3}}
        batches |= {
            "ban 256": [ban] * 256,
            "one ngram": [free(logits_processors=[ngram])] + [plain] * 31,
            "ngram 32": [free(logits_processors=[ngram])] * 32,
        }
    take_turns(
        {name: partial(speed, llm, *batch) for name, batch in batches.items()}
        | {f"extraction {n}": partial(extraction, llm, n) for n in (1, 16, 256)}
    )


if __name__ == "__main__":
    main()
