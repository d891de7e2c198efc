"""What a large body costs a server: past the limit on values, and below it."""

from collections.abc import Iterator

from ...host.errors import say
from ...series.pin import Release
from .. import engine_env
from .figures import STOCK, Figure

REFUSAL_LIMIT = 1.0


def measure(release: Release) -> Iterator[Figure]:
    """The figures, from real servers."""
    say("Sending large bodies to the stock CPU build and ours in turn")
    report = engine_env.run_script(
        engine_env.install(release),
        "bench_bodies.py",
        str(engine_env.install(release, stock=True)),
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        OMP_NUM_THREADS="1",
    )
    pairs = [(seconds, REFUSAL_LIMIT) for seconds in report["refusal"]]
    work = "Refusing a body of 4 million objects"
    yield Figure(work, "A limit", pairs, "s", at_most=1)
    for body, pairs in report["below"].items():
        yield Figure(f"A body of {body}", STOCK, pairs, "s", at_most=1.1)
