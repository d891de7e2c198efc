"""`make test`: the shared files, the tooling, and the engine on each model runner."""

import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from ..host import paths, pip_config, process, venvs
from ..host.errors import Failure, say
from ..series import series
from ..series.pin import Release
from ..wheel import recipe
from . import engine_env

SUITES = ("unit", "tooling", "engine")
NO_TESTS = 5  # pytest's exit status


@dataclass(frozen=True)
class _Run:
    name: str
    child: subprocess.Popen[bytes]
    log: Path | None
    """None if its output shows as it comes."""


class _Pytest:
    """Starts runs of pytest side by side, and keeps their exit statuses by name."""

    def __init__(self, stack: ExitStack, keyword: str) -> None:
        self.results: dict[str, int] = {}
        self._stack = stack
        self._selection = [f"-k={keyword}"] if keyword else []

    def start(
        self, name: str, python: Path, args: list[str], env: dict[str, str], live: bool
    ) -> _Run:
        """A run of pytest that has begun. Unless `live`, its output is held back."""
        log = out = None
        if live:
            say(f"\nTesting {name}")
        else:
            log = process.log_file(name.lower().replace(" ", "-"))
            out = self._stack.enter_context(log.open("wb"))
        # -P keeps the checkout's vllm/ from shadowing the installed wheel.
        command = [str(python), "-Pm", "pytest", *args, *self._selection]
        child = process.started(
            command, cwd=paths.ROOT, env=env, stdout=out, stderr=out
        )
        return _Run(name, self._stack.enter_context(child), log)

    def finish(self, runs: list[_Run]) -> None:
        """Wait for each in turn, and show its output if that was held back."""
        for run in runs:
            if run.log:
                say(f"\nTesting {run.name}")
            self.results[run.name] = run.child.wait()
            if run.log:
                sys.stdout.buffer.write(run.log.read_bytes())
                sys.stdout.flush()


def test(releases: list[Release], suite: str, keyword: str, device: str) -> None:
    """Run one suite or all. `device` is where the unit tests put their tensors."""
    if suite and suite not in SUITES:
        raise Failure(f"Unknown suite {suite!r}. Choose from: {', '.join(SUITES)}.")
    recipe.check_device(device)
    suites = [suite] if suite else SUITES
    with ExitStack() as stack:
        pytest, background = _Pytest(stack, keyword), []
        if "tooling" in suites:
            # It keeps only one core busy, so it goes on beside the other suites.
            background.append(_start_tooling(pytest, live=bool(suite)))
        for release in releases:
            own = own_tests_only(release, releases, keyword)
            if "unit" in suites and (suite or not own):
                pytest.finish([_start_unit(pytest, release, device)])
            if "engine" in suites and own:
                # They fill the idle cores while the next release is built.
                background += _start_engine(pytest, release, own)
            elif "engine" in suites:
                pytest.finish(_start_engine(pytest, release))
        pytest.finish(background)

    results = pytest.results
    if all(status == NO_TESTS for status in results.values()):
        raise Failure("No test ran. Check K=.")
    passing = (0, NO_TESTS) if keyword else (0,)
    if failed := [name for name, status in results.items() if status not in passing]:
        raise Failure(f"Tests failed: {'; '.join(failed)}.")
    say(f"Tests passed: {'; '.join(results)}.")


def own_tests_only(
    release: Release, releases: list[Release], keyword: str
) -> list[str]:
    """Each patch's own test, if only those run on this release. Otherwise empty.

    That is so beside a newer release of its engine. `releases` come oldest first.
    """
    newest = [other for other in releases if other.engine == release.engine][-1]
    if keyword or release is newest:
        return []
    own = (test for patch in series.load(release) for test in patch.tests)
    return list(dict.fromkeys(own))


def test_image(release: Release, device: str, keyword: str) -> None:
    """Run `tests/image/`. Raises `Failure` if a test fails."""
    recipe.check_device(device)
    command = [str(venvs.dev()), "-m", "pytest", "tests/image", "-s", f"-k={keyword}"]
    command += ["--tb=short", f"--release={release.version}", f"--device={device}"]
    env = engine_env.environment(VLLM_PATCHES_CACHE=str(paths.CACHE))
    if process.run_interruptibly(command, cwd=paths.ROOT, env=env):
        raise Failure("The image's tests failed.")


def _start_tooling(pytest: _Pytest, live: bool) -> _Run:
    pip_config.configured()  # Now, as those tests unlink the tools' pip.conf.
    env = process.environment()
    return pytest.start("tooling", venvs.dev(), ["tests/tooling"], env, live)


def _start_unit(pytest: _Pytest, release: Release, device: str) -> _Run:
    """The run of `tests/unit/` with this release's torch and numpy."""
    name = f"the shared files with the packages of {release.version}"
    python, args = (
        engine_env.dependencies(release),
        ["tests/unit", f"--device={device}"],
    )
    return pytest.start(name, python, args, process.environment(), live=True)


def _start_engine(
    pytest: _Pytest, release: Release, only: Sequence[str] = ()
) -> list[_Run]:
    """A run of `tests/engine/`, or `only` those tests, for each of the pin's runners.

    A process imports vLLM for one runner, so each gets its own.
    """
    python = engine_env.install(release)
    stock = engine_env.install_stock_beside(release)
    if only:
        say(
            f"\nOn {release.version}, only each patch's own test runs, and reports "
            f"last. `make test RELEASE={release.version}` runs all tests."
        )
    tests = only or ["tests/engine"]
    args = [*tests, f"--engine={release.engine}", f"--stock={stock}"]
    return [
        pytest.start(
            f"vLLM {release.version} on the {runner.upper()} model runner",
            python,
            [*args, f"--runner={runner}"],
            engine_env.environment(),
            live=runner == release.runners[0] and not only,
        )
        for runner in release.runners
    ]
