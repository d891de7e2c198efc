"""A server under requests at and around every limit."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ...host import process
from ...host.errors import say
from ...series.pin import Release
from .. import engine_env
from .figures import Figure

REQUESTS = 2000


def measure(release: Release) -> Iterator[Figure]:
    """The server's memory at the end against halfway, and a stream's longest gap.

    The test fails on a harmed bystander, a hang, a 500 or a valid request refused.
    """
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        command = [str(engine_env.install(release)), "-Pm", "pytest"]
        command += ["tests/engine/v1/test_request_storm.py", f"--storm-report={path}"]
        command += [f"--storm-requests={REQUESTS}"]
        process.run_logged("The request storm", command, engine_env.environment())
        report = json.loads(path.read_text())
    outcomes = (f"{kind}: {n}" for kind, n in sorted(report["outcomes"].items()))
    say(
        f"{', '.join(outcomes)}. {report['must_be_served']} had to be served. All "
        f"{report['health_checks']} health checks were answered, the slowest in "
        f"{report['slowest_health']:.2f} s"
    )
    _, half, _, end = report["memory"]
    work = f"Storm: server memory after {REQUESTS:,} requests"
    yield Figure(work, "Halfway through", [(end, half)], "MB", at_most=1.02)
    # The first half includes what the engine sets up on first use.
    for which, gaps in (("first", report["gaps"][:2]), ("second", report["gaps"][2:])):
        work = f"Storm: a stream's longest gap in the {which} half"
        pair = (max(gaps), report["control_gap"])
        yield Figure(work, "Beside plain requests", [pair], "s")
