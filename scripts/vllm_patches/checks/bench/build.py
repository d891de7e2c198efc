"""`make wheel` against unpacking and packing the official wheel, and the patcher."""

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
from ...wheel import patcher, recipe
from .. import engine_env
from .figures import Figure, in_turn

ROUNDS = 3
PATCHER_SECONDS = 5.0


def measure(release: Release) -> Iterator[Figure]:
    """The speed and the peak memory of a warm `make wheel`, and the patcher's time."""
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
    pairs = [(seconds, PATCHER_SECONDS) for seconds in _applying(release, official)]
    yield Figure("The patcher's `apply`, with bytecode", "A limit", "s", "≤ 1", pairs)


def _applying(release: Release, official: Path) -> Iterator[float]:
    """The seconds that each round takes to patch the installed official wheel."""
    python = engine_env.dependencies(release)
    with tempfile.TemporaryDirectory() as folder:
        site = venvs.ensure_folder(Path(folder, "site"), official, python)
        # The patcher then writes bytecode, as it does after pip.
        _run([python, "-m", "py_compile", site / "vllm" / "__init__.py"])
        built = patcher.build(release, Path(folder))
        command: list[str | Path] = ["env", f"PYTHONPATH={site}", python, built]
        for _ in range(ROUNDS):
            yield _run([*command, "apply"])[0]
            _run([*command, "revert"])


def _run(command: process.Command) -> tuple[float, float]:
    """Seconds, and the peak resident megabytes of the largest process."""
    start = time.perf_counter()
    with process.started(command, cwd=paths.ROOT, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise Failure(f"`{' '.join(map(str, command))}` failed.")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6
