"""`make wheel` against unpacking and packing the official wheel."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from ...host import paths, process, venvs
from ...host.errors import Failure
from ...series import download
from ...series.pin import Release
from ...wheel import recipe
from .figures import Figure, in_turn

ROUNDS = 3


def measure(release: Release) -> Iterator[Figure]:
    """The speed and the peak memory of a warm `make wheel`."""
    recipe.build(release, "cuda", paths.DIST)  # warms the cache
    official = download.fetch(release.wheel_for(recipe.host()))
    tool: list[str | Path] = [venvs.dev(), "-Pm", "wheel"]
    peaks = []

    def ours() -> float:
        make = ["make", "-s", "wheel", f"RELEASE={release.version}", "DEVICE=cuda"]
        seconds, megabytes = _run(make)
        peaks.append(megabytes)
        return seconds

    def theirs() -> float:
        with tempfile.TemporaryDirectory() as out:
            seconds = _run([*tool, "unpack", official, "-d", out])[0]
            return seconds + _run([*tool, "pack", *Path(out).iterdir(), "-d", out])[0]

    pairs = in_turn(ours, theirs, ROUNDS)
    yield Figure("`make wheel`, warm", "`wheel unpack` + `pack`", "s", "≥ 4", pairs)
    yield Figure(
        "`make wheel`: peak memory", "A limit", "MB", "≤ 1", [(max(peaks), 500)]
    )


def _run(command: process.Command) -> tuple[float, float]:
    """Seconds, and the peak resident megabytes of the largest process."""
    start = time.perf_counter()
    with process.started(command, cwd=paths.ROOT, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise Failure(f"`{' '.join(map(str, command))}` failed.")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6
