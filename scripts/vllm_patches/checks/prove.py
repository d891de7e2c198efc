"""`make prove`: each patch's test fails just before that patch, and passes with it."""

import tempfile
from contextlib import ExitStack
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
    chosen = [
        (release, patches[:position], patch)
        for release in releases
        for patches in [series.load(release)]
        for position, patch in enumerate(patches)
        if (patch.name == file_name(name) if name else _has_proof(patch))
    ]
    if not chosen:
        raise Failure(f"No series has a patch {name!r}. `make status` lists them.")
    width = max(len(patch.name) for _, _, patch in chosen)
    row = f"{{:9}}{{:{width + 2}}}{{:9}}{{:9}}{{}}".format
    print(row("Release", "Patch", "Before", "With", "Verdict"), flush=True)
    unproven = 0
    for release, earlier, patch in chosen:
        with files.exclusive(f"prove-{release.version}"):
            before, after = _outcomes(release, earlier, patch)
        verdict = _NO_PROOF.get(before, "proven")
        if after != "passes":
            verdict = "unproven: its test does not pass with it"
        unproven += verdict != "proven"
        print(row(release.version, patch.name, before, after, verdict), flush=True)
    print(f"{len(chosen) - unproven} of {len(chosen)} patches proven", flush=True)
    if unproven:
        logs = paths.shown(paths.LOGS)
        raise Failure(
            f"Correct each unproven patch or its Test: line, or drop the patch. "
            f"The tests' output is in {logs}/prove-*.log."
        )


def _has_proof(patch: Patch) -> bool:
    """Upstream has tested a backport, so it needs no test of ours."""
    return bool(patch.tests) or not patch.is_backport


def _outcomes(release: Release, earlier: list[Patch], patch: Patch) -> tuple[str, str]:
    """What the patch's tests do before it and with it.

    Only a whole proof is remembered: a lone failure may have another cause.
    """
    if not patch.tests:
        raise Failure(f"{patch.name} has no Test: line. Add one.")
    memo = paths.CACHE / "proofs" / _key(release, [*earlier, patch])
    if memo.exists():
        return _PROOF
    sides = {"before": earlier, "with": [*earlier, patch]}
    runs = {}
    for side, patches in sides.items():
        say(f"Testing {release.version} {side} {patch.name}")
        log = process.log_file(f"prove-{release.version}-{side}-{patch.name}")
        runs[log] = _install(release, patches)
    found = _run_together(runs, patch.tests)
    if None in found and "gpu" in release.runners:  # Only that runner speculates.
        found = _run_together(runs, [*patch.tests, "--runner=gpu"])
    before, after = (outcome or "breaks" for outcome in found)
    if (before, after) == _PROOF:
        files.write(memo, b"")
    return before, after


def _install(release: Release, patches: list[Patch]) -> Path:
    """The Python of an environment with just these patches.

    Two environments take turns, so the one with a patch is then before the next.
    """
    # Upstream cannot be built for a CPU without that patch: its own wheel stands in.
    on_cpu = any(patch.name == series.CPU_PATCH for patch in patches)
    device, out = "cpu" if on_cpu else "cuda", paths.CACHE / "wheels" / "prove"
    built = recipe.plan(release, device, patches=patches).write(out)
    home = paths.VENVS / f"{release.version}-prove-{len(patches) % 2}"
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
    read += [path for path in helpers if not path.name.startswith("test_")]
    return files.digest(
        *proven.tests,
        *(patch.diff for patch in patches),
        *(files.digest(paths.shown(path), path.read_bytes()) for path in read),
    )


def _run_together(pythons: dict[Path, Path], tests: list[str]) -> list[str | None]:
    """The tests' outcome in each Python, all at once. The keys are the logs."""
    env = engine_env.environment(PYTEST_ADDOPTS="")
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
        return [_outcome(child.wait(), report) for child, report in runs]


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
