"""`make env`: an environment in which the real engine runs on this machine."""

import json
import tempfile
from pathlib import Path
from typing import Any

from ..host import paths, process, venvs
from ..series import download
from ..series.pin import Release
from ..wheel import overlay_lock, recipe


def make_env(release: Release, folder: str, stock: bool) -> None:
    """Make the environment, by default under `.venvs/`, and print how to enter it."""
    home = Path(folder).expanduser().resolve() if folder else None
    python = install(release, stock=stock, home=home)
    print(f"source {paths.shown(python.with_name('activate'))}")


def install(
    release: Release,
    *,
    stock: bool = False,
    device: str = "cpu",
    home: Path | None = None,
) -> Path:
    """Make or update the environment, and return its Python."""
    release = release.ours if stock else release
    if stock:
        lock, built = release.engine_lock, _stock_wheel(release, device)
    else:
        planned = recipe.plan(release, device)
        lock = overlay_lock.current(release, planned, release.engine_lock)
        built = planned.write(paths.CACHE / "wheels")
    name = _name(release, device) + ("-stock" if stock else "")
    name += f"+{release.overlay.label}" if release.overlay else ""
    return venvs.ensure(home or paths.VENVS / name, lock, built, release.python)


def dependencies(release: Release) -> Path:
    """The Python of the same environment, for work that needs no wheel built."""
    home = paths.VENVS / release.version
    return venvs.ensure(home, release.engine_lock, version=release.python)


def install_stock_beside(release: Release, device: str = "cpu") -> Path:
    """A folder with stock vLLM. On `PYTHONPATH` it hides the patched one."""
    folder = paths.CACHE / "stock" / _name(release, device)
    built = _stock_wheel(release, device)
    return venvs.ensure_folder(folder, built, dependencies(release))


def _stock_wheel(release: Release, device: str) -> Path:
    """The official wheel, or the stock CPU build."""
    if device == "cuda":
        return download.fetch(release.wheel_for(recipe.host()))
    return recipe.build(release, "cpu", paths.CACHE / "wheels", stock=True)


def _name(release: Release, device: str) -> str:
    return release.version if device == "cpu" else f"{release.version}-{device}"


def environment(**extra: str) -> dict[str, str]:
    """The variables under which tests, demos and benchmarks run an engine."""
    cache = str(paths.CACHE / "engine")
    return process.environment(**process.PRIVATE, VLLM_CACHE_ROOT=cache, **extra)


def run_script(python: Path, script: str, *args: str, **variables: str) -> Any:
    """Run a file of `scripts/inside/` outside the checkout, and return its report."""
    env = environment(**{"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | variables)
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        path = paths.ROOT / "scripts" / "inside" / script
        what = f"{path.stem} in {python.parents[1].name}"
        process.run_logged(what, [python, path, report, *args], env, cwd=Path(folder))
        return json.loads(report.read_text())
