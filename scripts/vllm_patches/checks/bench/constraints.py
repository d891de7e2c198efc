"""Specs under speculation, and what a slow compile costs other requests.

Steps are counted for up to 48 greedy tokens of JSON lines, with 3 drafts a step. The
gap is over 7 new schemas that are sized to compile in a second or two, on `AsyncLLM`.
It includes the stream's ordinary step.
"""

from collections.abc import Iterator
from typing import Any

from ...host.errors import Failure, say
from ...series.pin import Release
from .. import engine_env
from .figures import STRUCTURED, Figure
from .servers import ONE_THREAD


def measure(release: Release) -> Iterator[Figure]:
    """The figures. Raises `Failure` if speculation changes a greedy text."""
    say("Counting steps with and without speculation")
    ours, unspeculated = _steps(release, "ngram"), _steps(release, "none")
    stock = _steps(release, "ngram", stock=True)
    for name, output in ours.items():
        if output["tokens"] != unspeculated[name]["tokens"]:
            raise Failure(f"Speculation changes the text of {name}. Run `make test`.")
    for name, others, against, goal in [
        ("regex", stock, STRUCTURED, "≤ 1.1"),
        ("allow_tokens", unspeculated, "No speculation", "≤ 0.9"),
        ("ban_tokens", unspeculated, "No speculation", "≤ 0.9"),
    ]:
        pair = (ours[name]["steps"], others[name]["steps"])
        work = f"`{name}` under n-gram speculation"
        yield Figure(work, against, "steps", goal, [pair])

    say("Compiling large schemas beside a stream")
    gaps = engine_env.run_script(
        engine_env.install(release),
        "bench_bystander.py",
        VLLM_ENABLE_V1_MULTIPROCESSING="1",
        **ONE_THREAD,
    )
    say(f"The engine's first constraint held the stream for {gaps['first']:.2f} s")
    work = "A stream's longest gap while a schema compiles"
    yield Figure(work, "The time to compile it", "s", "≤ 0.25", gaps["pairs"])


def _steps(release: Release, speculation: str, stock: bool = False) -> Any:
    """From the GPU model runner, the only one that speculates."""
    python = engine_env.install(release, stock=stock)
    return engine_env.run_script(
        python, "bench_speculation.py", speculation, TRITON_INTERPRET="1"
    )
