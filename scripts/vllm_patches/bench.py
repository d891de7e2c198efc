"""`make bench`: each figure is a ratio of two things measured in this run."""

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


def bench(release: Release) -> None:
    print(f"{platform.machine()}, {os.cpu_count()} cores")
    met = _wheel_build(release) + _generation(release)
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
    rounds = [
        [engine.run_script(python, "bench_engine.py") for python in pythons]
        for _ in range(ROUNDS)
    ]
    stock, patched = (
        max(run["plain"] for run in side) for side in zip(*rounds, strict=True)
    )
    ratio = patched / stock
    figure = f"{ratio:.2f}x ({patched:.0f} tokens/s; stock {stock:.0f})"
    return [_report("generation with the mask", figure, "0.97x", ratio >= 0.97)]
