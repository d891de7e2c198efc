"""`make env`: an environment in which the real engine runs on this machine's CPU."""

import json
import tempfile
from pathlib import Path
from typing import Any

from ..host import paths, process, venvs
from ..series.pin import Release
from ..wheel import overlay_lock, recipe

# vLLM and Ray otherwise look up outside addresses and send usage statistics.
_PRIVATE = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def make_env(release: Release, folder: str, stock: bool) -> None:
    """Make the environment, by default under `.venvs/`, and print how to enter it."""
    home = Path(folder).expanduser().resolve() if folder else None
    python = install(release, stock=stock, home=home)
    print(f"source {paths.shown(python.with_name('activate'))}")


def install(release: Release, *, stock: bool = False, home: Path | None = None) -> Path:
    """Make or update the environment, and return its Python."""
    release = release.ours if stock else release
    planned = recipe.plan(release, "cpu", stock=stock)
    lock = overlay_lock.current(release, planned, release.engine_lock)
    name = f"{release.version}-stock" if stock else release.version
    name += f"+{release.overlay.label}" if release.overlay else ""
    built = planned.write(paths.CACHE / "wheels")
    return venvs.ensure(home or paths.VENVS / name, lock, built, release.python)


def dependencies(release: Release) -> Path:
    """The Python of the same environment, for work that needs no wheel built."""
    home = paths.VENVS / release.version
    return venvs.ensure(home, release.engine_lock, version=release.python)


def install_stock_beside(release: Release) -> Path:
    """A folder with the stock CPU build. On `PYTHONPATH` it hides the patched one."""
    built = recipe.build(release, "cpu", paths.CACHE / "wheels", stock=True)
    return venvs.ensure_folder(
        paths.CACHE / "stock" / release.version, built, dependencies(release)
    )


def environment(**extra: str) -> dict[str, str]:
    """The variables under which tests, demos and benchmarks run an engine."""
    cache = str(paths.CACHE / "engine")
    return process.environment(**_PRIVATE, VLLM_CACHE_ROOT=cache, **extra)


def run_script(python: Path, script: str, *args: str, **variables: str) -> Any:
    """Run a file of `scripts/inside/` outside the checkout, and return its report."""
    env = environment(**{"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | variables)
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        path = paths.ROOT / "scripts" / "inside" / script
        what = f"{path.stem} in {python.parents[1].name}"
        process.run_logged(what, [python, path, report, *args], env, cwd=Path(folder))
        return json.loads(report.read_text())
