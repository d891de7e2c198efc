"""`make test`: the shared files, the tooling, and the engine on each model runner."""

import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from ..host import paths, pip_config, process, venvs
from ..host.errors import Failure, say
from ..series import pin
from ..series.pin import Release
from ..wheel import recipe, resolve
from . import engine_env, type_check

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
    """Run one suite or all. `device` has the unit tests' tensors, and V1 engines."""
    if suite and suite not in SUITES:
        raise Failure(f"Unknown suite {suite!r}. Choose from: {', '.join(SUITES)}.")
    recipe.check_device(device)
    suites = [suite] if suite else SUITES
    on_engine = with_engine_tests(releases) if "engine" in suites else []
    on_unit = with_unit_tests(releases) if "unit" in suites else []
    with ExitStack() as stack:
        # The longest runs go on throughout, and the others take turns beside them.
        pytest, tooling, longest = _Pytest(stack, keyword), [], []
        if "tooling" in suites:
            tooling = [_start_tooling(pytest, live=bool(suite))]
        if on_engine:
            alone = suite == "engine" and len(on_engine) == 1
            longest = _start_engine(pytest, on_engine[0], device, live=alone)
        pytest.finish(tooling)
        for release in releases:
            if release in on_unit:
                pytest.finish([_start_unit(pytest, release, device)])
            if release in on_engine[1:]:
                pytest.finish(_start_engine(pytest, release, device, live=True))
            elif release not in on_engine and not suite and not keyword:
                status = build_and_type_check(release)
                pytest.results[f"the types of {release.version}"] = status
        pytest.finish(longest)

    results = pytest.results
    if all(status == NO_TESTS for status in results.values()):
        raise Failure("No test ran. Check K=.")
    passing = (0, NO_TESTS) if keyword else (0,)
    if failed := [name for name, status in results.items() if status not in passing]:
        raise Failure(f"Tests failed: {'; '.join(failed)}.")
    say(f"Tests passed: {'; '.join(results)}.")


def with_engine_tests(releases: list[Release]) -> list[Release]:
    """The releases whose engine tests run.

    A release that was asked for alone; else the default, then those of another engine.
    """
    if len(releases) == 1:
        return releases
    default = pin.load(paths.DEFAULT_RELEASE)
    return [default, *(each for each in releases if each.engine != default.engine)]


def with_unit_tests(releases: list[Release]) -> list[Release]:
    """The releases with whose packages the unit tests run.

    Those tests use no vLLM. So a release is left out if it locks no package in another
    version than an earlier one does.
    """
    chosen: list[tuple[Release, dict[str, str]]] = []
    for release in releases:
        own = resolve.entries(release.engine_lock)
        if all(earlier | own != own | earlier for _, earlier in chosen):
            chosen.append((release, own))
    return [release for release, _ in chosen]


def build_and_type_check(release: Release) -> int:
    """Build the CUDA wheel and check its types. Returns 1 if they are wrong, else 0."""
    say(
        f"\nBuilding and type-checking {release.version}. "
        f"`make test RELEASE={release.version}` runs its engine tests."
    )
    planned = recipe.plan_on_any_host(release)
    planned.write(paths.CACHE / "wheels")
    if problems := type_check.problems(release, planned.applied):
        say("\n".join(problems))
    return int(bool(problems))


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
    pytest: _Pytest, release: Release, device: str, live: bool
) -> list[_Run]:
    """A run of `tests/engine/` for each of the pin's runners. The first may be `live`.

    A process imports vLLM for one runner, so each gets its own.
    """
    device = device if release.engine == "v1" else "cpu"
    runners = ["gpu"] if device == "cuda" else release.runners
    python = engine_env.install(release, device=device)
    stock = engine_env.install_stock_beside(release, device)
    args = ["tests/engine", f"--engine={release.engine}", f"--stock={stock}"]
    return [
        pytest.start(
            f"vLLM {release.version} on the {runner.upper()} model runner",
            python,
            [*args, f"--runner={runner}"],
            engine_env.environment(),
            live=live and runner == runners[0],
        )
        for runner in runners
    ]
