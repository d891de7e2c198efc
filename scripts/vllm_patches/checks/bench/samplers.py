"""The batched built-ins: their time in a step, and their steps under speculation."""

from collections.abc import Iterator

from ...host.errors import Failure, say
from ...series.pin import Release
from .. import engine_env
from .figures import Figure

NAMES = ("dry", "xtc", "top_n_sigma", "typical", "no_repeat_ngram")


def measure(release: Release, device: str) -> Iterator[Figure]:
    """The figures. Raises `Failure` if a sampler that should be idle is not."""
    say("Timing the samplers")
    python = engine_env.install(release, device=device)
    found = engine_env.run_script(
        python, "bench_samplers.py", device, OMP_NUM_THREADS="1"
    )
    on = f", on {found['device']}" if found["device"] else ""

    def figure(name: str, key: str, work: str, against: str, goal: str) -> Figure:
        pairs = [(ours / 1e3, other / 1e3) for ours, other in found[f"{name} {key}"]]
        return Figure(f"`{name}`, {work}{on}", against, "ms", goal, pairs)

    for name in NAMES:
        goal = "≤ 1" if name == "typical" else "≤ 0.5"
        for batch in "32", "256":
            against = "One sampling step with top-p"
            yield figure(name, batch, f"batch {batch}", against, goal)
        work, against = "256 sequences at once", "Your own processor for each"
        yield figure(name, "one by one", work, against, "≥ 10" if on else "≥ 1")
        if f"{name} length" in found:
            yield figure(name, "length", "20,000 tokens", "2,000 tokens", "≤ 10")
    if device == "cpu":
        yield from _under_speculation(release)


def _under_speculation(release: Release) -> Iterator[Figure]:
    say("Counting steps under speculation")
    python, args = engine_env.install(release), ("ngram", "samplers")
    found = engine_env.run_script(
        python, "bench_speculation.py", *args, TRITON_INTERPRET="1"
    )
    for name in NAMES:
        if found[name]["tokens"] != found["none"]["tokens"]:
            raise Failure(f"An idle {name} changes the text. Run `make test`.")
        pair = found[name]["steps"], found["none"]["steps"]
        work = f"`{name}` under n-gram speculation"
        yield Figure(work, "No processor", "steps", "≤ 1.1", [pair])
