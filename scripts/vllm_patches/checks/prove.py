"""`make prove`: each patch's test fails just before that patch, and passes with it."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from ..host import files, paths, process, venvs
from ..host.errors import Failure, say
from ..series import added_files, series
from ..series.patch import Patch, file_name
from ..series.pin import Release
from ..wheel import recipe
from . import engine_env, junit, testing

_PROOF = ("fails", "passes")
_NO_PROOF = {
    "passes": "obsolete: its test passes without it",
    "breaks": "unproven: without it, set-up or collection fails",
}


def prove(releases: list[Release], name: str) -> None:
    """Print a verdict for each patch, or the named one. Raises if one is unproven."""
    chosen = {
        release.version: [
            patch.name
            for patch in series.load(release)
            if (patch.name == file_name(name) if name else _has_proof(patch))
        ]
        for release in releases
    }
    if not (names := [each for names in chosen.values() for each in names]):
        raise Failure(f"No series has a patch {name!r}. `make status` lists them.")
    row = f"{{:9}}{{:{max(map(len, names)) + 2}}}{{:9}}{{:9}}{{}}".format
    print(row("Release", "Patch", "Before", "With", "Verdict"), flush=True)
    unproven = 0
    for release in releases:
        with files.exclusive(f"prove-{release.version}"):
            for patch, before, after in _outcomes(release, chosen[release.version]):
                verdict = _NO_PROOF.get(before, "proven")
                if after != "passes":
                    verdict = "unproven: its test does not pass with it"
                unproven += verdict != "proven"
                print(row(release.version, patch, before, after, verdict), flush=True)
    print(f"{len(names) - unproven} of {len(names)} patches proven", flush=True)
    if unproven:
        logs = paths.shown(paths.LOGS)
        raise Failure(
            f"Correct each unproven patch or its Test: line, or drop the patch. "
            f"The tests' output is in {logs}/prove-*.log."
        )


def _has_proof(patch: Patch) -> bool:
    """Upstream has tested a backport, so it needs no test of ours."""
    return bool(patch.tests) or not patch.is_backport


def _outcomes(release: Release, names: list[str]) -> Iterator[tuple[str, str, str]]:
    """Each named patch's name, and what its tests do before it and with it.

    Only a whole proof is remembered: a lone failure may have another cause.
    """
    patches = series.load(release)
    install = cache(lambda count: _install(release, patches[:count]))
    # By the number of patches up to and including the one to prove.
    memos = {
        count: paths.CACHE / "proofs" / _key(release, patches[:count])
        for count, patch in enumerate(patches, 1)
        if patch.name in names
    }
    for count, memo in memos.items():
        patch = patches[count - 1]
        if not patch.tests:
            raise Failure(f"{patch.name} has no Test: line. Add one.")
        if memo.exists():
            yield patch.name, *_PROOF
            continue
        pythons = {}
        for side, applied in (("before", count - 1), ("with", count)):
            say(f"Testing {release.version} {side} {patch.name}")
            log = process.log_file(f"prove-{release.version}-{side}-{patch.name}")
            pythons[log] = install(applied)
        with _running(pythons, patch.tests) as wait:
            if count + 1 in memos and not memos[count + 1].exists():
                install(count + 1)
            found = wait()
        if None in found and "gpu" in release.runners:  # Only that runner speculates.
            with _running(pythons, [*patch.tests, "--runner=gpu"]) as wait:
                found = wait()
        before, after = (outcome or "breaks" for outcome in found)
        if (before, after) == _PROOF:
            files.write(memo, b"")
        yield patch.name, before, after


def _install(release: Release, patches: list[Patch]) -> Path:
    """The Python of an environment with just these patches.

    Three environments take turns: one before a patch, one with it, and one that is
    meanwhile given the next.
    """
    # Upstream cannot be built for a CPU without that patch: its own wheel stands in.
    on_cpu = any(patch.name == series.CPU_PATCH for patch in patches)
    device, out = "cpu" if on_cpu else "cuda", paths.CACHE / "wheels" / "prove"
    built = recipe.plan(release, device, patches=patches).write(out)
    home = paths.VENVS / f"{release.version}-prove-{len(patches) % 3}"
    return venvs.ensure(home, release.engine_lock, built, release.python)


def _key(release: Release, patches: list[Patch]) -> str:
    """What the last patch's proof depends on: engine, environment and tests."""
    proven = patches[-1]
    read = [release.folder / "release.toml", paths.ROOT / "pyproject.toml"]
    read += sorted(release.folder.glob("requirements-*.txt"))
    read += filter(Path.exists, [release.build_lock])
    read += added_files.of_patches(release, patches).values()
    read += [paths.ROOT / file for file in proven.test_files]
    helpers = sorted((paths.ROOT / "tests" / "engine").rglob("*.py"))
    helpers += sorted((paths.ROOT / "scripts" / "inside").glob("*.py"))
    read += [path for path in helpers if not path.name.startswith("test_")]
    return files.digest(
        *proven.tests,
        *(patch.diff for patch in patches),
        *(files.digest(paths.shown(path), path.read_bytes()) for path in read),
    )


@contextmanager
def _running(
    pythons: dict[Path, Path], tests: list[str]
) -> Iterator[Callable[[], list[str | None]]]:
    """Yields a function that waits for the tests' outcome in each Python.

    All run at once. The keys of `pythons` are their logs.
    """
    env = engine_env.environment(PYTEST_ADDOPTS="", DEVICE="cpu")
    with ExitStack() as stack:
        runs = []
        for log, python in pythons.items():
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            out, report = stack.enter_context(log.open("wb")), Path(folder, "junit.xml")
            command = [str(python), "-Pm", "pytest", "-x", f"--junitxml={report}"]
            child = process.started(
                [*command, *tests], cwd=paths.ROOT, env=env, stdout=out, stderr=out
            )
            runs.append((stack.enter_context(child), report))
        yield lambda: [_outcome(child.wait(), report) for child, report in runs]


def _outcome(status: int, report: Path) -> str | None:
    """Returns "passes", "fails" in a test's own body, or "breaks" before that.

    None if none of the tests is for this model runner.
    """
    found = set(junit.outcomes(report).values())
    if status == testing.NO_TESTS:
        return None
    if "failed" in found:
        return "fails"
    return "passes" if status == 0 and found == {"passed"} else "breaks"
