"""The per-step rows of `make bench`, on one device. Writes pairs of microseconds."""

import json
import sys
import time
import types
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from bench_inputs import INSTANCE, SCHEMA, spec
from vllm.logits_specs import Registry, Vocabulary
from vllm.logits_specs.runtime.chain import Chain, Job, run_chains

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, TOKENS = 151_936, 151_665  # Qwen2.5's
ROUNDS = 15
DEVICE = torch.device(sys.argv[2])


def timed(work: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if DEVICE.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return (time.perf_counter() - start) * 1e6


def in_turn(*sides: Callable[[], float], rounds: int = ROUNDS) -> list[list[float]]:
    """Each round's times. One more round warms up."""
    times = []
    for number in range(rounds + 1):
        found = {side: side() for side in (reversed(sides) if number % 2 else sides)}
        times.append([found[side] for side in sides])
    return times[1:]


def softmax(logits: torch.Tensor) -> torch.Tensor:
    return logits.softmax(dim=-1)


def sampling_step(logits: torch.Tensor) -> torch.Tensor:
    """A token for each row, at a temperature, and without top-k, top-p or penalties."""
    weights = softmax(logits / 0.7)
    return weights.div_(torch.empty_like(weights).exponential_()).argmax(dim=-1)


def mask(batch: int, against: Callable[[torch.Tensor], object]) -> list[list[float]]:
    """The model runners' call, and another. Each meets freshly written logits."""
    scores = torch.randn(batch, ROWS, device=DEVICE)
    logits, ids = scores.clone(), torch.arange(TOKENS, ROWS, device=DEVICE)

    def after_the_head(work: Callable[[], object]) -> float:
        logits.copy_(scores)
        return timed(work)

    return in_turn(
        partial(after_the_head, lambda: logits.index_fill_(-1, ids, -torch.inf)),
        partial(after_the_head, lambda: against(logits)),
    )


def ours(registry: Registry, processor: Any, ids: list[int], batch: int = 1) -> float:
    """Per token and sequence, with the making of each sequence's processor."""
    scores = torch.randn(batch, registry.vocabulary.size, device=DEVICE)
    logits, jobs, output = scores.clone(), list[Job](), list[int]()
    chains = (Job(n, Chain(registry, [processor]), [0], output) for n in range(batch))
    total = timed(lambda: jobs.extend(chains))
    for token_id in ids:
        logits.copy_(scores)
        total += timed(lambda: run_chains(jobs, logits))
        assert logits[-1, token_id] == scores[-1, token_id], "It was masked, or failed."
        assert logits[-1].isneginf().any()
        output.append(token_id)
    return total / len(ids) / batch


def enforcer(tokenizer: Any, ids: list[int]) -> Callable[[], float]:
    """The library's own vLLM processor, given two names whose modules are gone."""
    absent = types.ModuleType("vllm.transformers_utils.tokenizer")
    absent.MistralTokenizer = type(None)  # type: ignore[attr-defined]
    sys.modules[absent.__name__] = absent
    sys.modules["transformers.tokenization_utils"] = transformers
    from lmformatenforcer import JsonSchemaParser
    from lmformatenforcer.integrations import vllm as library

    data = library.build_token_enforcer_tokenizer_data(tokenizer, False, len(tokenizer))
    scores = torch.randn(len(tokenizer), device=DEVICE)

    def sequence() -> None:
        processor = library.build_vllm_logits_processor(data, JsonSchemaParser(SCHEMA))
        for count in range(len(ids)):
            logits = processor(ids[:count], scores)
        assert logits[ids[-1]] == scores[ids[-1]] and logits.isneginf().any()

    return lambda: timed(sequence) / len(ids)


def ban_first(output_ids: list[int], logits: torch.Tensor) -> torch.Tensor:
    logits[0] = -torch.inf
    return logits


def main() -> None:
    if DEVICE.type == "cuda" and not torch.cuda.is_available():
        sys.exit("error: PyTorch sees no GPU. Omit DEVICE=cuda.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    cost = partial(ours, Registry(Vocabulary(len(tokenizer), lambda: tokenizer)))
    one, many = map(tokenizer.encode, map(json.dumps, (INSTANCE, [INSTANCE] * 100)))
    assert len(many) >= 2000
    single = partial(cost, spec(SCHEMA), one)
    report = {
        "device": torch.cuda.get_device_name() if DEVICE.type == "cuda" else "",
        "mask 32": mask(32, sampling_step),
        "mask 256": mask(256, softmax),
        "enforcer": in_turn(single, enforcer(tokenizer, one)),
        "batch": in_turn(partial(single, 320), partial(single, 32)),
    }
    for key, processor in [
        ("length", spec({"type": "array", "items": SCHEMA})),
        ("own", ban_first),
    ]:
        report[key] = in_turn(
            *(partial(cost, processor, many[:n]) for n in (2000, 200))
        )
    Path(sys.argv[1]).write_text(json.dumps(report))


if __name__ == "__main__":
    main()
