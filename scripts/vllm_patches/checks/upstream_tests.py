"""`make test-upstream`: upstream's tests, on the stock CPU build and the patched one.

Many need a GPU or a model, and fail on both. None may fail only on patched.
The tests that go upstream with the patches run on patched alone, and must all pass.
"""

import os
import shutil
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from ..host import paths, process
from ..host.errors import Failure, indented, say
from ..series import for_upstream, sdist, series
from ..series.pin import Release
from . import engine_env, junit, testing
from .junit import Outcome

SIDES = ("stock", "patched")


def test_upstream(releases: list[Release], keyword: str) -> None:
    """Print the counts. Raises `Failure` for a test that must pass and does not."""
    lost, failed = [], []
    for release in releases:
        stock, patched = _run(release, keyword)
        for side, results in zip(SIDES, (stock, patched), strict=True):
            _print_counts(release, side, results)
        if own := run_for_upstream(release, engine_env.install(release), keyword):
            _print_counts(release, "for-upstream", own)
        failed += [f"{release.version} {name}" for name in own if own[name] != "passed"]
        # What cannot be collected is reported whatever K= selects.
        if not (keyword and own and set(stock.values()) <= {"error"}):
            lost += [f"{release.version} {n}" for n in regressions(stock, patched)]
    problems = [
        f"{len(names)} {what}:\n"
        + indented(names[:20])
        + f"See {paths.shown(paths.LOGS)}/upstream-*-{log}.log."
        for names, what, log in [
            (lost, "of upstream's tests pass only on the stock CPU build", "patched"),
            (failed, "of the tests in for-upstream/ do not pass", "for-upstream"),
        ]
        if names
    ]
    if problems:
        raise Failure("\n".join(problems))
    print("Every test that passes on the stock CPU build passes on the patched one.")


def _print_counts(release: Release, row: str, results: dict[str, Outcome]) -> None:
    counts = Counter(results.values())
    counts["failed"] += counts["error"]
    shown = (f"{counts[k]:,} {k}" for k in ("passed", "failed", "skipped"))
    print(f"{release.version:8}{row:14}{', '.join(shown)}", flush=True)


def regressions(stock: dict[str, Outcome], patched: dict[str, Outcome]) -> list[str]:
    """The tests that pass only on the stock CPU build.

    Raises `Failure` if none passes there.
    """
    passing = [name for name, outcome in stock.items() if outcome == "passed"]
    if not passing:
        raise Failure(
            "No test passed on the stock CPU build, so nothing was compared. Check K=, "
            f"and {paths.shown(paths.LOGS)}/upstream-*-stock.log."
        )
    return [name for name in passing if patched.get(name) != "passed"]


def _run(release: Release, keyword: str) -> list[dict[str, Outcome]]:
    """Each side's outcomes. They run side by side, and never ask the model hub."""
    if not release.upstream_tests:
        raise Failure(f"The pin of {release.version} has no upstream_tests. List some.")
    pythons = [engine_env.install(release, stock=side == "stock") for side in SIDES]
    selection = [f"tests/{path}" for path in release.upstream_tests]
    say(f"Running the tests of vLLM {release.version} without and with the patches")
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        _place_upstreams_tests(release, folder)
        if release.engine == "v1":
            engine_env.run_script(pythons[0], "stand_in_models.py", name)
            shutil.copy(paths.ROOT / "scripts/inside/upstream_plugin.py", folder)
            selection += ["-p", "upstream_plugin"]
        env = engine_env.environment(
            HF_HUB_OFFLINE="1", HF_HOME=name, OMP_NUM_THREADS="1", PYTHONHASHSEED="0"
        )
        children = []
        for side, python in zip(SIDES, pythons, strict=True):
            out = stack.enter_context(_log(release, side).open("wb"))
            command = _pytest(python, side, keyword, *selection, "--timeout=120")
            child = process.started(command, cwd=name, env=env, stdout=out, stderr=out)
            children.append(stack.enter_context(child))
        for each in children:
            each.wait()
        return [junit.outcomes(folder / f"{side}.xml") for side in SIDES]


def run_for_upstream(
    release: Release, python: Path, keyword: str
) -> dict[str, Outcome]:
    """The outcomes of the tests in `for-upstream/`, placed among upstream's own.

    They may download small models. Raises `Failure` if pytest does not finish.
    """
    loaded = [for_upstream.load(release, patch) for patch in series.load(release)]
    if not (selection := [test for extras in loaded for test in extras.tests]):
        return {}
    say(f"Running the tests that go upstream with the patches of {release.version}")
    log = _log(release, "for-upstream")
    env = engine_env.environment(
        # Upstream's servers are started as `vllm serve`.
        PATH=os.pathsep.join([str(python.parent), *os.get_exec_path()]),
        PYTEST_TIMEOUT="600",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
    )
    with tempfile.TemporaryDirectory() as name, log.open("wb") as out:
        folder = Path(name)
        _place_upstreams_tests(release, folder)
        for extras in loaded:
            sdist.place(extras.files, folder)
        command = _pytest(python, "report", keyword, *selection)
        status = process.run_interruptibly(
            command, cwd=name, env=env, stdout=out, stderr=out
        )
        results = junit.outcomes(folder / "report.xml")
    if status not in (0, testing.NO_TESTS) and set(results.values()) <= {"passed"}:
        raise Failure(f"pytest ended with status {status}. See {paths.shown(log)}.")
    return results


def _pytest(python: Path, name: str, keyword: str, *args: str) -> list[str]:
    """The command for a run of pytest that writes its report to `<name>.xml`."""
    options = [f"-k={keyword}", f"--junitxml={name}.xml", f"--basetemp={name}-tmp"]
    options += ["--continue-on-collection-errors", "--tb=short"]
    return [str(python), "-m", "pytest", *args, *options]


def _place_upstreams_tests(release: Release, folder: Path) -> None:
    """Write the sdist's tests without its package, so they use the installed one."""
    for path, file in sdist.read(release):
        if path.startswith(("tests/", "pyproject.toml")):
            sdist.place({path: file}, folder)


def _log(release: Release, name: str) -> Path:
    return process.log_file(f"upstream-{release.version}-{name}")
