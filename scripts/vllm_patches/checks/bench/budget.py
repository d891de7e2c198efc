"""What a large spec costs a wide request, and a trial costs `structured_outputs`."""

from collections.abc import Iterator

from ...host.errors import say
from ...series.pin import Release
from .. import engine_env
from .figures import STOCK, Figure


def measure(release: Release) -> Iterator[Figure]:
    """The figures, from real servers."""
    say("Sending schemas to the stock CPU build and ours in turn, then wide requests")
    report = engine_env.run_script(
        engine_env.install(release),
        "bench_budget.py",
        str(engine_env.install(release, stock=True)),
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        OMP_NUM_THREADS="1",  # Leaves a core for the front end, as a GPU would.
    )
    work = "First token under `structured_outputs`"
    for key in ("known", "new"):
        yield Figure(f"{work}, {key} schema", STOCK, report[key], "s", at_most=1.1)
    yield Figure(f"{work}, a server's first schema", STOCK, [report["cold"]], "s")
    for request, found in report["wide"].items():
        for what, unit in (("time", "s"), ("memory", "MB")):
            work = f"{request}: {what}"
            yield Figure(work, "Without the spec", found[unit], unit, at_most=1.5)
