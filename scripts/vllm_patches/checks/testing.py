"""`make test`: the tooling's tests, and the engine's on each model runner."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from ..host import paths, pip_config, process, venvs
from ..host.errors import Failure, say
from ..series.pin import Release
from ..wheel import recipe
from . import engine_env, quilt

SUITES = ("tooling", "engine")
RUNNERS = ("cpu", "gpu")
_NO_TESTS = 5  # pytest's exit status


class _Runs:
    """Runs of pytest, side by side. The first shows live, and the others after it."""

    def __init__(self, stack: ExitStack) -> None:
        self.results: dict[str, int] = {}
        self._stack = stack
        self._open: list[tuple[str, subprocess.Popen[bytes], Path | None]] = []

    def start(self, name: str, command: process.Command, env: dict[str, str]) -> None:
        log = out = None
        if self._open:
            log = paths.CACHE / "logs" / f"{name.lower().replace(' ', '-')}.log"
            log.parent.mkdir(parents=True, exist_ok=True)
            out = self._stack.enter_context(log.open("wb"))
        else:
            say(f"\nTesting {name}")
        child = process.started(
            command, cwd=paths.ROOT, env=env, stdout=out, stderr=out
        )
        self._open.append((name, self._stack.enter_context(child), log))

    def finish(self) -> None:
        while self._open:
            name, child, log = self._open.pop(0)
            if log:
                say(f"\nTesting {name}")
            self.results[name] = child.wait()
            if log:
                sys.stdout.buffer.write(log.read_bytes())
                sys.stdout.flush()


def test(releases: list[Release], suite: str, keyword: str) -> None:
    if suite and suite not in SUITES:
        raise Failure(f"Unknown suite {suite!r}. Choose from: {', '.join(SUITES)}.")
    options = ["-k", keyword] if keyword else []
    with ExitStack() as stack:
        runs = _Runs(stack)
        if suite != "engine":
            # It keeps only one core busy, so it goes on beside the first release.
            pip_config.configured()  # now, as those tests unlink the tools' pip.conf
            command = [str(venvs.dev()), "-m", "pytest", "tests/tooling", *options]
            runs.start("tooling", command, process.environment(**quilt.settings()))
        for release in releases if suite != "tooling" else []:
            _start_engine_tests(runs, release, options)
            runs.finish()
        runs.finish()

    results = runs.results
    if all(status == _NO_TESTS for status in results.values()):
        raise Failure("No test ran. Check K=.")
    passing = (0, _NO_TESTS) if keyword else (0,)
    if failed := [name for name, status in results.items() if status not in passing]:
        raise Failure(f"Tests failed: {'; '.join(failed)}.")
    say(f"Tests passed: {'; '.join(results)}.")


def test_image(release: Release, device: str, keyword: str) -> None:
    command = [str(venvs.dev()), "-m", "pytest", "tests/image", "-s", "-k", keyword]
    command += ["--tb=short", f"--release={release.version}", f"--device={device}"]
    recipe.is_compiled(release, device)  # refuses an unknown device
    env = engine_env.environment(VLLM_PATCHES_CACHE=str(paths.CACHE))
    if process.run_interruptibly(command, cwd=paths.ROOT, env=env):
        raise Failure("The image's tests failed.")


def _start_engine_tests(runs: _Runs, release: Release, options: list[str]) -> None:
    """A process imports vLLM for one runner, so each gets its own."""
    python = engine_env.install(release)
    stock = engine_env.install(release, stock=True)
    for runner in release.runners:
        # -P keeps the checkout's vllm/ from shadowing the installed wheel.
        command = [str(python), "-Pm", "pytest", "tests/engine", *options]
        command += [f"--runner={runner}", f"--stock-python={stock}"]
        name = f"vLLM {release.version} on the {runner.upper()} model runner"
        runs.start(name, command, engine_env.environment())
