"""What the checks of a request cost, over HTTP.

Its argument is the Python of the stock CPU build.
"""

import json
import random
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import psutil

import servers
from bench_engine import PROMPT, engine_options
from bench_inputs import SCHEMA

WIDTH, WIDE_ROUNDS, FIRST_TOKEN_ROUNDS, STARTS = 256, 3, 101, 3

Pairs = list[tuple[float, float]]


class Server:
    def __init__(self, python: str, executor: str, *flags: str) -> None:
        options = engine_options()
        command = [str(Path(python).with_name("vllm")), "serve", options.pop("model")]
        command += ["--served-model-name=bench", f"--max-num-seqs={WIDTH}"]
        command += [f"--distributed-executor-backend={executor}", *flags]
        for name, value in options.items():
            command.append(f"--{name}" if value is True else f"--{name}={value}")
        start = time.perf_counter()
        self.process, self.client = servers.start(command)
        self.seconds_to_start = time.perf_counter() - start

    def seconds(self, **fields: Any) -> float:
        """Until the whole answer has arrived. Encoding the request does not count."""
        body = {"model": "bench", "prompt": PROMPT, "ignore_eos": True} | fields
        content = json.dumps(body).encode()
        start = time.perf_counter()
        self.client.post("/completions", content=content, cast_to=str)
        return time.perf_counter() - start

    def seconds_to_first_token(self, schema: Any) -> float:
        return self.seconds(structured_outputs={"json": schema}, max_tokens=1)

    def seconds_and_megabytes(self, **fields: Any) -> tuple[float, float]:
        """The memory is the sum of the peaks of its processes, the trial's aside."""
        parent = psutil.Process(self.process.pid)
        folders = [
            Path(f"/proc/{process.pid}")
            for process in (parent, *parent.children(recursive=True))
            if "trial_start.py" not in " ".join(process.cmdline())
        ]
        for folder in folders:
            (folder / "clear_refs").write_text("5")  # Resets the peak.
        seconds = self.seconds(**fields)
        states = ((folder / "status").read_text() for folder in folders)
        kibibytes = sum(int(text.split("VmHWM:")[1].split()[0]) for text in states)
        return seconds, kibibytes * 1024 / 1e6

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()


def first_tokens(ours: Server, stock: Server, schemas: Iterable[Any]) -> Pairs:
    """Seconds for one token under each schema. The sides take turns to go first."""
    pairs = []
    for number, schema in enumerate(schemas):
        order = (stock, ours) if number % 2 else (ours, stock)
        seconds = {side: side.seconds_to_first_token(schema) for side in order}
        pairs.append((seconds[ours], seconds[stock]))
    return pairs


def new_schema() -> Any:
    text = json.dumps(SCHEMA)
    for key in SCHEMA["properties"]:
        text = text.replace(f'"{key}"', f'"{key}_{uuid.uuid4().hex[:4]}"')
    return json.loads(text)


def wide(server: Server, new_spec: Callable[[], Any], **shape: Any) -> dict[str, Pairs]:
    """With and without a spec. Only its compilation is done ahead, by one sequence."""
    found: dict[str, Pairs] = {"s": [], "MB": []}
    server.seconds(max_tokens=4, **shape)
    for _ in range(WIDE_ROUNDS):
        plain = server.seconds_and_megabytes(max_tokens=4, **shape)
        specs = [new_spec()]
        if specs[0]["name"] == "choice":
            server.seconds(max_tokens=1, logits_processors=specs)
        own = server.seconds_and_megabytes(
            max_tokens=4, logits_processors=specs, **shape
        )
        for pairs, pair in zip(
            found.values(), zip(own, plain, strict=True), strict=True
        ):
            pairs.append(pair)
    return found


def choice() -> Any:
    choices = [uuid.uuid4().hex[:12] for _ in range(30_000)]
    return {"name": "choice", "args": {"choices": choices}}


def allow_tokens() -> Any:
    ids = random.sample(range(50_000), 40_000)
    return {"name": "allow_tokens", "args": {"ids": ids}}


def started(python: str) -> tuple[Server, float]:
    """A new server, and the seconds that its first schema has taken."""
    # One process for core and worker, as on one GPU. An idle worker would spin.
    server = Server(python, "uni")
    server.seconds(max_tokens=1)
    return server, server.seconds_to_first_token(SCHEMA)


def main() -> None:
    report: dict[str, Any] = {"start": [], "cold": []}
    for python in (sys.executable, sys.argv[2]):  # A new install has no bytecode.
        (folder,) = Path(python).parents[1].glob("lib/*/site-packages/vllm")
        subprocess.run([python, "-m", "compileall", "-qq", "-j0", folder], check=False)
    for number in range(STARTS):
        order = -1 if number % 2 else 1
        sides = [started(python) for python in (sys.executable, sys.argv[2])[::order]]
        (ours, stock), cold = zip(*sides[::order], strict=True)
        report["start"].append((ours.seconds_to_start, stock.seconds_to_start))
        report["cold"].append(cold)
        if number == STARTS - 1:
            new = (new_schema() for _ in range(FIRST_TOKEN_ROUNDS))
            report["known"] = first_tokens(ours, stock, [SCHEMA] * FIRST_TOKEN_ROUNDS)
            report["new"] = first_tokens(ours, stock, new)
        for side in (ours, stock):
            side.stop()

    server = Server(sys.executable, "mp")
    report["wide"] = {
        f"`choice` of 30,000, `n={WIDTH}`": wide(server, choice, n=WIDTH),
        f"`allow_tokens` of 40,000, `n={WIDTH}`": wide(server, allow_tokens, n=WIDTH),
        f"`allow_tokens` of 40,000, {WIDTH} prompts": wide(
            server, allow_tokens, prompt=[PROMPT] * WIDTH
        ),
    }
    server.stop()
    Path(sys.argv[1]).write_text(json.dumps(report))


if __name__ == "__main__":
    main()
