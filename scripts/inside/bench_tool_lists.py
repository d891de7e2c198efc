"""What a list of tools costs a required hermes call's first token, over HTTP.

Its argument is the Python of the stock CPU build. The chat template leaves the tools
out of the prompt, so that the prompt's length does not hide the grammar's cost. In a
new list, every tool and every argument has a new name.
"""

import json
import re
import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from bench_budget import Pairs, Server
from bench_engine import MODEL, PROMPT
from bench_inputs import new_tools
from tool_requests import ToolRequest, tokenizer_with_markers
from vllm.config import ModelConfig, VllmConfig
from vllm.constraints.v1.core.exact_backend import ExactBackend
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.structured_output.backend_types import StructuredOutputOptions

TOOLS, ROUNDS, KNOWN_ROUNDS, LARGE_ROUNDS = 128, 7, 31, 3


def first_token(server: Server, tools: list[Any]) -> float:
    """Seconds until a stream of one token. Encoding the request does not count."""
    body = {"model": "bench", "messages": [{"role": "user", "content": PROMPT}]}
    more = {"tools": tools, "tool_choice": "required", "max_tokens": 1, "stream": True}
    content = json.dumps(body | more).encode()
    start = time.perf_counter()
    events = server.client.post("/chat/completions", content=content, cast_to=str)
    seconds = time.perf_counter() - start
    assert '"finish_reason":"length"' in events, events
    return seconds


def in_turn(ours: Callable[[], float], other: Callable[[], float], n: int) -> Pairs:
    """A pair of measurements for each of `n` rounds. They take turns to go first."""
    pairs = []
    for number in range(n):
        early = other() if number % 2 else None
        pairs.append((ours(), other() if early is None else early))
    return pairs


def new_list(server: Server, count: int, strict: bool | None = True) -> float:
    return first_token(server, new_tools(count, strict))


def against_stock(ours: Server, stock: Server, strict: bool | None) -> dict[str, Pairs]:
    known, sides = new_tools(TOOLS, strict), (ours, stock)
    own_new, other_new = (partial(new_list, side, TOOLS, strict) for side in sides)
    own, other = (partial(first_token, side, known) for side in sides)
    return {
        "new": in_turn(own_new, other_new, ROUNDS),
        "known": in_turn(own, other, 1 + KNOWN_ROUNDS)[1:],
    }


def with_one_changed(server: Server) -> Pairs:
    """Seconds for a known list with a new tool in its middle, and for that list."""
    known, middle = new_tools(TOOLS, strict=True), TOOLS // 2

    def changed() -> float:
        new = new_tools(1, strict=True)
        return first_token(server, [*known[:middle], *new, *known[middle + 1 :]])

    first_token(server, known)
    return in_turn(changed, partial(first_token, server, known), KNOWN_ROUNDS)


def peak_megabytes(tokenizer: str) -> Pairs:
    """The most that Python allocates for a long new list, and for a short one.

    That is for the parser, the rewriting, the core's grammar and its first mask, all in
    this process: a server's resident memory does not show a short list at all.
    """
    config = VllmConfig(model_config=ModelConfig(MODEL, tokenizer=tokenizer))
    loaded = cached_tokenizer_from_config(config.model_config)
    backend = ExactBackend(config, loaded, config.model_config.get_vocab_size())

    def peak(count: int) -> float:
        tools = new_tools(count, strict=True)
        tracemalloc.start()
        request = ToolRequest("hermes", loaded, tools=tools, tool_choice="required")
        tag = request.params(1).structured_outputs.exact_tag
        grammar = backend.compile_grammar(StructuredOutputOptions.STRUCTURAL_TAG, tag)
        grammar.fill_bitmask(backend.allocate_token_bitmask(1), 0)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most / 1e6

    peak(2)  # It builds the tokenizer's tables.
    return [(peak(10 * TOOLS), peak(TOOLS))]


def check_that_none_fell_back(server: Server) -> None:
    metrics = server.client.get(
        str(server.client.base_url.join("/metrics")), cast_to=str
    )
    if re.search(r"^vllm:constraint_fallbacks_total\{", metrics, re.MULTILINE):
        sys.exit("A list of tools has fallen back, so `exact` was not measured.")


def main() -> None:
    flags = ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    tokenizer = tokenizer_with_markers(MODEL, Path("markers"))
    flags.append(f"--tokenizer={tokenizer}")
    ours, stock = (Server(p, "uni", *flags) for p in (sys.executable, sys.argv[2]))
    for side in (ours, stock) * 3:
        new_list(side, 2)
    many, few = (partial(new_list, ours, count) for count in (10 * TOOLS, TOOLS))
    report = {
        "strict": against_stock(ours, stock, True),
        "unsaid": against_stock(ours, stock, None),
        "changed": with_one_changed(ours),
        "tenfold": in_turn(many, few, LARGE_ROUNDS),
    }
    check_that_none_fell_back(ours)
    for side in (ours, stock):
        side.stop()
    Path(sys.argv[1]).write_text(
        json.dumps(report | {"peak": peak_megabytes(tokenizer)})
    )


if __name__ == "__main__":
    main()
