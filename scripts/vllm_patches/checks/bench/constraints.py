"""Specs under speculation, and what a slow compile costs other requests."""

from collections.abc import Iterator
from typing import Any

from ...host.errors import Failure, say
from ...series.pin import Release
from .. import engine_env
from .figures import STOCK, Figure


def measure(release: Release) -> Iterator[Figure]:
    """The figures. Raises `Failure` if speculation changes a greedy text."""
    say("Counting steps with and without speculation")
    ours, unspeculated = _steps(release, "ngram"), _steps(release, "none")
    stock = _steps(release, "ngram", stock=True)
    for name, output in ours.items():
        if output["tokens"] != unspeculated[name]["tokens"]:
            raise Failure(f"Speculation changes the text of {name}. Run `make test`.")
    for name, others, against, goal in [
        ("regex", stock, f"{STOCK}, `structured_outputs`", 1.1),
        ("allow_tokens", unspeculated, "No speculation", 0.9),
        ("ban_tokens", unspeculated, "No speculation", 0.9),
    ]:
        pair = (ours[name]["steps"], others[name]["steps"])
        work = f"`{name}` under n-gram speculation"
        yield Figure(work, against, [pair], "steps", at_most=goal)

    say("Compiling large schemas beside a stream")
    gaps = engine_env.run_script(
        engine_env.install(release),
        "bench_bystander.py",
        VLLM_ENABLE_V1_MULTIPROCESSING="1",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        OMP_NUM_THREADS="1",  # Leaves a core for compiling, as a GPU would.
    )
    say(f"The engine's first constraint held the stream for {gaps['first']:.2f} s")
    work = "A stream's longest gap while a schema compiles"
    yield Figure(work, "The time to compile it", gaps["pairs"], "s", at_most=0.25)


def _steps(release: Release, speculation: str, stock: bool = False) -> Any:
    """From the GPU model runner, the only one that speculates."""
    python = engine_env.install(release, stock=stock)
    return engine_env.run_script(
        python, "bench_speculation.py", speculation, TRITON_INTERPRET="1"
    )
