"""The processor time that a large body costs a server's processes.

The objects are in `kv_transfer_params`, and 4 million of them are 44 MB. Both sides
refuse the token ids as too long, and the base64 is in `user`, so those two rows hold
little but the reading.

Its argument is the Python of the stock CPU build.
"""

import base64
import json
import random
import sys
from pathlib import Path
from typing import Any

import openai
import psutil

from bench_budget import Pairs, Server
from bench_inputs import SCHEMA

ROUNDS = 7
COMPLETIONS, CHAT = "/completions", "/chat/completions"
TEMPLATE = "--chat-template={{ messages[0].content }}"


def encoded(**fields: Any) -> bytes:
    return json.dumps({"model": "bench", "max_tokens": 1} | fields).encode()


def objects(count: int, **fields: Any) -> bytes:
    """In the field that travels furthest: to the worker."""
    return encoded(prompt="a", kv_transfer_params={"a": [{"a": 10}] * count}, **fields)


def bodies_below_the_limit() -> dict[str, tuple[str, bytes, str]]:
    """Each one's route, its bytes, and a word of the answer that both sides give."""
    rng = random.Random(0)
    ids = [rng.choices(range(50_000), k=10**6)] * 4
    media = base64.b64encode(rng.randbytes(30 * 10**6)).decode()
    tools = [
        {"type": "function", "function": {"name": f"f{i}", "parameters": SCHEMA}}
        for i in range(20_000)
    ]
    chat = {"messages": [{"role": "user", "content": "a"}], "tool_choice": "none"}
    return {
        "900,000 objects": (COMPLETIONS, objects(900_000), "choices"),
        "300,000 objects, `n=2`": (COMPLETIONS, objects(300_000, n=2), "choices"),
        "20,000 tools": (CHAT, encoded(tools=tools, **chat), "choices"),
        "4 million token ids": (COMPLETIONS, encoded(prompt=ids), "context length"),
        "40 MB of base64": (COMPLETIONS, encoded(prompt="a", user=media), "choices"),
    }


def used_seconds(server: Server) -> float:
    """By all its threads so far. `psutil` counts only in hundredths of a second."""
    parent = psutil.Process(server.process.pid)
    return sum(
        int(path.read_text().split()[0]) / 1e9
        for process in (parent, *parent.children(recursive=True))
        for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    )


def cost(server: Server, route: str, body: bytes, expected: str) -> float:
    """With a small request after it, by whose end the body has been freed."""
    before = used_seconds(server)
    try:
        answer = server.client.post(route, content=body, cast_to=str)
    except openai.BadRequestError as error:
        answer = error.message
    if expected not in answer:
        sys.exit(f"The answer lacks {expected!r}: {answer[:500]}")
    server.seconds(prompt="a", max_tokens=1)
    return used_seconds(server) - before


def in_turn(ours: Server, stock: Server, route: str, body: bytes, word: str) -> Pairs:
    """Each side goes first in every other round, after one that warms up."""
    pairs = []
    for number in range(ROUNDS + 1):
        order = (stock, ours) if number % 2 else (ours, stock)
        seconds = {side: cost(side, route, body, word) for side in order}
        pairs.append((seconds[ours], seconds[stock]))
    return pairs[1:]


def main() -> None:
    pythons = sys.executable, sys.argv[2]
    ours, stock = (Server(python, "uni", TEMPLATE) for python in pythons)
    below = {
        name: in_turn(ours, stock, *request)
        for name, request in bodies_below_the_limit().items()
    }
    body = objects(4 * 10**6)
    refusal = [cost(ours, COMPLETIONS, body, "too many values") for _ in range(ROUNDS)]
    for side in (ours, stock):
        side.stop()
    Path(sys.argv[1]).write_text(json.dumps({"below": below, "refusal": refusal}))


if __name__ == "__main__":
    main()
