"""A server under requests at and around every limit.

Half of the requests have such values. The others combine `n`, prompts, specs, schemas,
nested values and adapters, on every route that generates. Specs get 3 s to compile,
and `structured_outputs` 4 s.
"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ...host import process
from ...host.errors import say
from ...series.pin import Release
from .. import engine_env
from .engines import SHORT_COMPILES
from .figures import Figure

REQUESTS = 2000
STALL_SECONDS = 1.0
"""The pause from which a reader takes a stream to be stuck."""
_TITLE = "Storm, given 3 s to compile a spec"


def measure(release: Release) -> Iterator[Figure]:
    """The server's memory at the end against halfway, and a stream's longest gap.

    The test fails on a harmed bystander, a hang, a 500 or a valid request refused.
    """
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        command = [str(engine_env.install(release)), "-Pm", "pytest"]
        command += ["tests/engine/v1/test_request_storm.py", f"--storm-report={path}"]
        command += [f"--storm-requests={REQUESTS}"]
        env = engine_env.environment(**SHORT_COMPILES)
        process.run_logged("The request storm", command, env)
        report = json.loads(path.read_text())
    say(", ".join(f"{key.replace('_', ' ')}: {each}" for key, each in report.items()))
    _, half, _, end = report["memory"]
    work = f"{_TITLE}: server memory after {REQUESTS:,} requests"
    yield Figure(work, "Halfway through", "MB", "≤ 1.02", [(end, half)])
    # The first half has no row: there upstream compiles its kernel for `logprobs`.
    work, gap = (
        f"{_TITLE}: a stream's longest gap in the second half",
        report["gaps"][2:],
    )
    yield Figure(work, "A limit", "s", "≤ 1", [(max(gap), STALL_SECONDS)])
