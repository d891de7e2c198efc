"""`make test-upstream`: upstream's tests of the patched files, on stock and patched.

Many need a GPU or a model, and fail on both. None may fail only on patched.
"""

import shutil
import subprocess
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from ..host import paths, process
from ..host.errors import Failure, say
from ..series import sdist
from ..series.pin import Release
from . import engine_env, junit
from .junit import Outcome

SIDES = ("stock", "patched")


def test_upstream(releases: list[Release], keyword: str) -> None:
    """Print both sides' counts. Raises `Failure` if a test passes only on stock."""
    lost = []
    for release in releases:
        stock, patched = _run(release, keyword)
        for side, results in zip(SIDES, (stock, patched), strict=True):
            counts = Counter(results.values())
            counts["failed"] += counts["error"]
            shown = (f"{counts[k]:,} {k}" for k in ("passed", "failed", "skipped"))
            print(f"{release.version:8}{side:9}{', '.join(shown)}", flush=True)
        lost += [f"{release.version} {name}" for name in regressions(stock, patched)]
    if lost:
        raise Failure(
            f"{len(lost)} of upstream's tests pass on stock and not on patched:\n"
            + "".join(f"  {name}\n" for name in lost[:20])
            + f"See {paths.shown(paths.CACHE / 'logs')}/upstream-*-patched.log."
        )
    print("Every test that passes on stock passes on patched.")


def regressions(stock: dict[str, Outcome], patched: dict[str, Outcome]) -> list[str]:
    """The tests that pass only on stock. Raises `Failure` if none passes there."""
    passing = [name for name, outcome in stock.items() if outcome == "passed"]
    if not passing:
        raise Failure(
            "No test passed on stock, so nothing was compared. Check K=, and "
            f"{paths.shown(paths.CACHE / 'logs')}/upstream-*-stock.log."
        )
    return [name for name in passing if patched.get(name) != "passed"]


def _run(release: Release, keyword: str) -> list[dict[str, Outcome]]:
    """Each side's outcomes. They run side by side, and never ask the model hub."""
    if not release.upstream_tests:
        raise Failure(f"The pin of {release.version} has no upstream_tests. List some.")
    pythons = [engine_env.install(release, stock=side == "stock") for side in SIDES]
    selection = [f"tests/{path}" for path in release.upstream_tests]
    wanted = {
        path: file
        for path, file in sdist.read(release)
        if path.startswith(("tests/", "pyproject.toml"))
    }
    say(f"Running the tests of vLLM {release.version} on stock and patched")
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        sdist.place(wanted, folder)
        if release.engine == "v1":
            engine_env.run_script(pythons[0], "stand_in_models.py", name)
            shutil.copy(paths.ROOT / "scripts/inside/upstream_plugin.py", folder)
            selection += ["-p", "upstream_plugin"]
        children: list[subprocess.Popen[bytes]] = []
        for side, python in zip(SIDES, pythons, strict=True):
            log = paths.CACHE / "logs" / f"upstream-{release.version}-{side}.log"
            log.parent.mkdir(parents=True, exist_ok=True)
            out = stack.enter_context(log.open("wb"))
            command = [str(python), "-m", "pytest", *selection, f"-k={keyword}"]
            command += [f"--junitxml={side}.xml", f"--basetemp={side}-tmp"]
            command += [
                "--continue-on-collection-errors",
                "--timeout=120",
                "--tb=short",
            ]
            env = engine_env.environment(
                HF_HUB_OFFLINE="1",
                HF_HOME=name,
                OMP_NUM_THREADS="1",
                PYTHONHASHSEED="0",
            )
            started = process.started(
                command, cwd=name, env=env, stdout=out, stderr=out
            )
            children.append(stack.enter_context(started))
        for child in children:
            child.wait()
        return [junit.outcomes(folder / f"{side}.xml") for side in SIDES]
