"""`make test`: the tooling's tests, then the engine's on each model runner."""

import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from . import engine, process, project, quilt, venvs, wheel
from .errors import Failure, say
from .pin import Release

SUITES = ("tooling", "engine")
RUNNERS = ("cpu", "gpu")
_NO_TESTS = 5  # pytest's exit status


def test(releases: list[Release], suite: str, keyword: str) -> None:
    if suite and suite not in SUITES:
        raise Failure(f"Unknown suite {suite!r}. Choose from: {', '.join(SUITES)}.")
    options = ["-k", keyword] if keyword else []
    results: dict[str, int] = {}
    if suite != "engine":
        command = [str(venvs.dev()), "-m", "pytest", "tests/tooling", *options]
        env = process.environment(**quilt.settings())
        with process.started(command, cwd=project.ROOT, env=env) as child:
            results["tooling"] = child.wait()
    if suite != "tooling":
        for release in releases:
            results |= _engine_tests(release, options)

    if all(status == _NO_TESTS for status in results.values()):
        raise Failure("No test ran. Check K=.")
    passing = (0, _NO_TESTS) if keyword else (0,)
    if failed := [name for name, status in results.items() if status not in passing]:
        raise Failure(f"Tests failed: {'; '.join(failed)}.")
    say(f"Tests passed: {'; '.join(results)}.")


def test_image(release: Release, device: str, keyword: str) -> None:
    command = [str(venvs.dev()), "-m", "pytest", "tests/image", "-s", "-k", keyword]
    command += ["--tb=short", f"--release={release.version}", f"--device={device}"]
    wheel.is_compiled(release, device)  # refuses an unknown device
    env = engine.environment(VLLM_PATCHES_CACHE=str(project.CACHE))
    if process.run_interruptibly(command, cwd=project.ROOT, env=env):
        raise Failure("The image's tests failed.")


def _engine_tests(release: Release, options: list[str]) -> dict[str, int]:
    """A process imports vLLM for one runner, so each gets its own, side by side."""
    python = engine.install(release)
    stock = engine.install(release, stock=True)
    with ExitStack() as stack:
        runs: dict[str, tuple[subprocess.Popen[bytes], Path | None]] = {}
        for runner in RUNNERS if release.is_v1 else RUNNERS[:1]:
            # The first run shows live. The other's output follows it.
            log = project.CACHE / "logs" / f"test-{runner}.log" if runs else None
            out = stack.enter_context(log.open("wb")) if log else None
            # -P keeps the checkout's vllm/ from shadowing the installed wheel.
            command = [str(python), "-Pm", "pytest", "tests/engine", *options]
            command += [f"--runner={runner}", f"--stock-python={stock}"]
            child = stack.enter_context(
                process.started(
                    command,
                    cwd=project.ROOT,
                    env=engine.environment(),
                    stdout=out,
                    stderr=out,
                )
            )
            runs[f"vLLM {release.version} on the {runner.upper()} model runner"] = (
                child,
                log,
            )
        results = {}
        for name, (child, log) in runs.items():
            say(f"\n{name}")
            results[name] = child.wait()
            if log:
                with log.open("rb") as text:
                    shutil.copyfileobj(text, sys.stdout.buffer)
                sys.stdout.flush()
    return results
