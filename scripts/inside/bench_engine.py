"""One engine of `make bench`: the stock CPU build or the patched one.

Each line that it reads names some work, of which it does one step. It answers 0, or
with the work's figure after the last step. Arguments after the first are engine
options to turn on.
"""

import asyncio
import copy
import json
import resource
import socket
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from huggingface_hub import snapshot_download

from bench_inputs import SCHEMA, spec, starts_an_instance
from costly import endless_for_llguidance
from installed import STOCK, V1
from vllm import LLM, SamplingParams

MODEL, PROMPT, TOKENS = "EleutherAI/pythia-70m", "A person, as JSON: ", 20


def engine_options(name: str = MODEL) -> dict[str, Any]:
    """The model is given as a folder, so that the network's delays do not count."""
    fetch = partial(snapshot_download, name, allow_patterns=["*.json", "*.safetensors"])
    try:
        model = fetch(local_files_only=True)
    except OSError:
        model = fetch()
    cache: dict[str, Any] = {"kv_cache_memory_bytes": 1 << 29}
    if not V1:
        cache = {"num_gpu_blocks_override": 1024, "swap_space": 0}
    eager = {"dtype": "float32", "enforce_eager": True, "max_model_len": 256}
    return {"model": model} | eager | cache


@cache
def servers_tokenizer(llm: LLM) -> Any:
    """0.3.3's server has one of its own, which `guided_json` changes."""
    return copy.deepcopy(llm.get_tokenizer())


def constraint(llm: LLM, schema: dict[str, Any]) -> dict[str, Any]:
    """A request's options for a schema, in this engine's own way."""
    if not STOCK:
        return {"logits_processors": [spec(schema)]}
    if V1:
        from vllm.sampling_params import StructuredOutputsParams

        return {"structured_outputs": StructuredOutputsParams(json=schema)}
    from vllm.entrypoints.openai.protocol import CompletionRequest
    from vllm.model_executor.guided_decoding import (
        get_guided_decoding_logits_processor as as_the_server_does,
    )

    request = CompletionRequest(
        model=MODEL, prompt=PROMPT, guided_json=json.dumps(schema)
    )
    processor = asyncio.run(as_the_server_does(request, servers_tokenizer(llm)))
    return {"logits_processors": [processor]}


def generate(
    llm: LLM,
    batch: int,
    constrained: int = 0,
    schema: Any = SCHEMA,
    tokens: int = TOKENS,
) -> Iterator[float]:
    """Tokens per second, with the first `constrained` requests under the schema."""
    engine, outputs = llm.llm_engine, dict[int, Any]()
    seconds, begin = 0.0, time.perf_counter()
    for number in range(batch):
        own = constraint(llm, schema) if number < constrained else {"ignore_eos": True}
        params = SamplingParams(temperature=0, max_tokens=tokens, **own)
        engine.add_request(str(number), PROMPT, params)
    while engine.has_unfinished_requests():
        outputs |= {int(done.request_id): done.outputs[0] for done in engine.step()}
        seconds += time.perf_counter() - begin
        yield 0
        begin = time.perf_counter()
    for number, output in outputs.items():
        assert output.finish_reason != "error", output
        if number < constrained:
            # JSON may begin with white space, so one token need not show more.
            too_short = tokens == 1 and output.text.isspace()
            assert too_short or starts_an_instance(output.text, schema), output
    yield sum(len(output.token_ids) for output in outputs.values()) / seconds


def new_schema(llm: LLM) -> Iterator[float]:
    """Seconds to the first token, for a schema that no cache has seen."""
    text = json.dumps(SCHEMA).replace("city", uuid.uuid4().hex[:6])
    yield 1 / max(generate(llm, 1, 1, json.loads(text), tokens=1))


def refusal(llm: LLM) -> Iterator[float]:
    begin = time.perf_counter()
    try:
        next(generate(llm, 1, 1, endless_for_llguidance()))
    except ValueError:
        yield time.perf_counter() - begin
    else:
        sys.exit("The costly schema was admitted.")


def memory() -> Iterator[float]:
    yield resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main() -> None:
    llm = LLM(**engine_options() | dict.fromkeys(sys.argv[2:], True))
    works: dict[str, Callable[[], Iterator[float]]] = {
        "first_token": partial(generate, llm, 1, tokens=1),
        "plain 1": partial(generate, llm, 1),
        "plain 32": partial(generate, llm, 32),
        "one_spec": partial(generate, llm, 32, 1),
        "json": partial(generate, llm, 32, 32),
        "new_schema": partial(new_schema, llm),
        "refusal": partial(refusal, llm),
        "memory": memory,
    }
    take_turns(works)


def take_turns(works: dict[str, Callable[[], Iterator[float]]]) -> None:
    """Answer on the socket that the first argument names, until it is closed."""
    work, figure = memory(), 1.0
    with socket.socket(fileno=int(sys.argv[1])).makefile("rw") as stream:
        while line := stream.readline():
            work = works[line.strip()]() if figure else work
            print(figure := next(work), file=stream, flush=True)


if __name__ == "__main__":
    main()
