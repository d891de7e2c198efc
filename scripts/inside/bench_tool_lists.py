"""What a list of tools costs a required hermes call's first token, over HTTP.

Its argument is the Python of the stock CPU build. The chat template leaves the tools
out of the prompt, so that the prompt's length does not hide the grammar's cost. In a
new list, every tool and every argument has a new name.
"""

import json
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from bench_budget import Pairs, Server
from bench_engine import MODEL, PROMPT
from bench_inputs import new_tools
from tool_requests import tokenizer_with_markers

TOOLS, ROUNDS, KNOWN_ROUNDS, LARGE_ROUNDS = 128, 7, 31, 3
MEMORY_TOOLS = 20 * TOOLS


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


def megabytes(server: Server) -> float:
    """The resident memory of the server and all its descendants, without files."""
    parent = psutil.Process(server.process.pid)
    tree = (parent, *parent.children(recursive=True))
    return sum(m.rss - m.shared for m in (each.memory_info() for each in tree)) / 1e6


def added_megabytes(server: Server, count: int) -> float:
    """What the server holds more for each new list of that many tools.

    It sends as many tools in all whatever the count, as a few fit into freed memory.
    """
    before, lists = megabytes(server), MEMORY_TOOLS // count
    for _ in range(lists):
        new_list(server, count)
    return max((megabytes(server) - before) / lists, 0.01)


def check_that_none_fell_back(server: Server) -> None:
    metrics = server.client.get(
        str(server.client.base_url.join("/metrics")), cast_to=str
    )
    if re.search(r"^vllm:constraint_fallbacks_total\{", metrics, re.MULTILINE):
        sys.exit("A list of tools has fallen back, so `exact` was not measured.")


def main() -> None:
    flags = ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    flags.append(f"--tokenizer={tokenizer_with_markers(MODEL, Path('markers'))}")
    ours, stock = (Server(p, "uni", *flags) for p in (sys.executable, sys.argv[2]))
    for side in (ours, stock) * 3:
        new_list(side, 2)
    # The short lists come first, or they would fit into what the long ones have freed.
    short, long = (added_megabytes(ours, count) for count in (TOOLS, 10 * TOOLS))
    many, few = (partial(new_list, ours, count) for count in (10 * TOOLS, TOOLS))
    report = {
        "strict": against_stock(ours, stock, True),
        "unsaid": against_stock(ours, stock, None),
        "changed": with_one_changed(ours),
        "tenfold": {"s": in_turn(many, few, LARGE_ROUNDS), "MB": [(long, short)]},
    }
    check_that_none_fell_back(ours)
    for side in (ours, stock):
        side.stop()
    Path(sys.argv[1]).write_text(json.dumps(report))


if __name__ == "__main__":
    main()
