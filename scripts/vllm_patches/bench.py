"""`make bench`: each figure is a ratio of two things measured in this run."""

import json
import os
import platform
import subprocess
import tempfile
import time
from pathlib import Path

from . import download, engine, process, project, venvs, wheel
from .errors import Failure, say
from .pin import Release

ROUNDS = 3
STORM_REQUESTS = 2000


def bench(release: Release) -> None:
    print(f"{platform.machine()}, {os.cpu_count()} cores")
    met = _wheel_build(release)
    if release.is_v1:
        met += _generation(release) + _storm(release)
    if not all(met):
        raise Failure("A target was missed. Repeat on an idle machine to be sure.")


def _report(label: str, figure: str, target: str, met: bool) -> bool:
    print(f"{label:28}{figure:50}{target}: {'met' if met else 'MISSED'}", flush=True)
    return met


def _measure(command: process.Command) -> tuple[float, float]:
    """Seconds, and the peak resident megabytes of the largest process."""
    start = time.perf_counter()
    with process.started(command, cwd=project.ROOT, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise Failure(f"`{' '.join(map(str, command))}` failed.")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def _wheel_build(release: Release) -> list[bool]:
    wheel.build(release, "cuda", project.DIST)  # warms the cache
    official = download.fetch(release.wheel_for(platform.machine()))
    tool: list[str | Path] = [venvs.dev(), "-Pm", "wheel"]
    with tempfile.TemporaryDirectory() as folder:
        baseline = _measure([*tool, "unpack", official, "-d", folder])[0]
        baseline += _measure([*tool, "pack", *Path(folder).iterdir(), "-d", folder])[0]
    make = ["make", "-s", "wheel", f"RELEASE={release.version}", "DEVICE=cuda"]
    runs = sorted(_measure(make) for _ in range(ROUNDS))
    seconds, memory = runs[ROUNDS // 2][0], max(run[1] for run in runs)
    ratio = baseline / seconds
    figure = f"{ratio:.1f}x ({seconds:.1f} s; unpack + pack {baseline:.1f} s)"
    return [
        _report("make wheel, speed", figure, "4x", ratio >= 4),
        _report("make wheel, memory", f"{memory:.0f} MB", "500 MB", memory < 500),
    ]


def _generation(release: Release) -> list[bool]:
    pythons = [engine.install(release, stock=stock) for stock in (True, False)]
    say("Generating with stock and patched in turn")
    stock_runs, runs = [], []
    for _ in range(ROUNDS):
        stock_runs.append(engine.run_script(pythons[0], "bench_engine.py"))
        runs.append(engine.run_script(pythons[1], "bench_engine.py", "processors"))
    stock = max(run["plain"] for run in stock_runs)
    plain, regex, refusal = (
        max(run[key] for run in runs) for key in ("plain", "regex", "refusal")
    )
    masked = f"{plain / stock:.2f}x ({plain:.0f} tokens/s; stock {stock:.0f})"
    print(f"{'a regex on every request':28}{regex / plain:.2f}x ({regex:.0f} tokens/s)")
    return [
        _report("generation with the mask", masked, "0.97x", plain / stock >= 0.97),
        _report("refusing a costly schema", f"{refusal:.1f} s", "5 s", refusal < 5),
    ]


def _storm(release: Release) -> list[bool]:
    """The test fails on a harmed bystander, a hang or a 500; memory is judged here."""
    say(f"Sending {STORM_REQUESTS:,} requests at and around the limits")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        command = [str(engine.install(release)), "-Pm", "pytest"]
        command += ["tests/engine/v1/test_request_storm.py", f"--storm-report={path}"]
        command += [f"--storm-requests={STORM_REQUESTS}"]
        process.run_logged("The request storm", command, engine.environment())
        report = json.loads(path.read_text())
    outcomes = ", ".join(
        f"{kind}: {n}" for kind, n in sorted(report["outcomes"].items())
    )
    print(f"{'storm':28}{outcomes}; all {report['bystanders']} bystanders right")
    _, half, _, end = report["memory"]
    figure = f"{end / half:.3f}x ({half:.0f} MB to {end:.0f} MB)"
    return [_report("memory over its second half", figure, "1.02x", end / half <= 1.02)]
