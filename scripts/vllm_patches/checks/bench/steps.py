"""The work that one step of sampling gains, on tensors of a device."""

from collections.abc import Iterator

from ...series.pin import Release
from .. import engine_env
from .figures import Figure


def measure(release: Release, device: str) -> Iterator[Figure]:
    """The figures for the mask and the processors, without an engine."""
    python = engine_env.install(release)
    found = engine_env.run_script(python, "bench_steps.py", device, OMP_NUM_THREADS="1")
    on = f", on {found['device']}" if found["device"] else ""
    for batch, against in ((32, "One sampling step"), (256, "One softmax")):
        work = f"The padding mask, batch {batch}{on}"
        yield Figure(work, against, found[f"mask {batch}"], "µs", at_most=0.01)
    work = f"`json_schema` per token{on}"
    yield Figure(work, "lm-format-enforcer", found["enforcer"], "µs", speed=20)
    for key, work, against in [
        ("length", "`json_schema` per token, 2,000 tokens", "200 tokens"),
        ("own length", "Your own processor per token, 2,000 tokens", "200 tokens"),
        ("batch", "`json_schema` per sequence, batch 320", "Batch 32"),
    ]:
        yield Figure(work + on, against, found[key], "µs", at_most=1.2)
