"""The work that one step of sampling gains, on tensors of a device.

The padding mask has Qwen2.5's 271 columns. At batch 32 its time is mostly that of any
PyTorch call on cold caches, so it is held against a whole sampling step. A processor's
time includes making it and applying its mask, as a worker does.
"""

from collections.abc import Iterator

from ...series.pin import Release
from .. import engine_env
from .figures import Figure


def measure(release: Release, device: str) -> Iterator[Figure]:
    """The figures for the mask and the processors, without an engine."""
    python = engine_env.install(release)
    found = engine_env.run_script(python, "bench_steps.py", device, OMP_NUM_THREADS="1")
    on = f", on {found['device']}" if found["device"] else ""
    for key, work, against, goal in [
        ("mask 32", "The padding mask, batch 32", "One sampling step", "≤ 0.01"),
        ("mask 256", "The padding mask, batch 256", "One softmax", "≤ 0.01"),
        ("enforcer", "`json_schema` per token", "lm-format-enforcer", "≥ 20"),
        ("length", "`json_schema` per token, 2,000 tokens", "200 tokens", "≤ 1.2"),
        ("own", "Your own processor per token, 2,000 tokens", "200 tokens", "≤ 1.2"),
        ("batch", "`json_schema` per sequence, batch 320", "Batch 32", "≤ 1.2"),
    ]:
        yield Figure(work + on, against, "µs", goal, found[key])
