"""`make patcher`: the series and the program that applies it, as one zip file."""

import importlib.metadata
import zipfile
from pathlib import Path

from ..host import paths
from ..patcher import hunks, record
from ..patcher.bundle import Bundle, Change, Series
from ..series import build_version, needs, reach, series, subset
from ..series.apply import Applied
from ..series.pin import Release
from . import metadata, patcher_needs, recipe, repack

_TOOLING = Path(__file__).parents[1]
_PROGRAM = ("__init__.py", "host/__init__.py", "host/errors.py", "patcher/*.py")


def make_patcher(release: Release, out: str) -> None:
    """Write the patcher into `out`, by default `dist/`, and print its path."""
    print(paths.shown(build(release, Path(out).resolve() if out else paths.DIST)))


def build(release: Release, out: Path) -> Path:
    """The path of the patcher, newly written into `out`. Its bytes are reproducible."""
    bundle = _bundle(release)
    members = _program() | bundle.members()
    target = out / f"vllm-{bundle.series.version}.pyz"
    with (
        recipe.publishing(target, bundle.series.version) as partial,
        zipfile.ZipFile(partial, "w") as archive,
    ):
        for name, data in sorted(members.items()):
            archive.writestr(repack.entry_for(name, False), data)
    return target


def _bundle(release: Release) -> Bundle:
    """It passes the checks of the wheel, and takes its requirements from that."""
    wheel = recipe.plan_on_any_host(release)
    applied, overlay = _without_cpu_patch(wheel.applied), release.overlay
    revision = build_version.of(release, wheel.applied).revision
    files = reach.package_changes(applied)
    origin = "A patcher applied it to an installed copy."
    return Bundle(
        Series(
            wheel.version,
            [int(number) for number in revision.split(".")],
            overlay.label if overlay else "",
            overlay.revision if overlay else 0,
            [patch.title for patch, _ in applied.steps],
        ),
        release.version_file,
        {
            path: _change(applied, wheel.applied, path)
            for path, file in files.items()
            if file != applied.originals.get(path)
        },
        patcher_needs.needs(release, wheel, applied),
        patcher_needs.changed_requirements(wheel),
        {p: f.data for p, f in files.items() if f and p not in applied.originals},
        metadata.notice(release, wheel.version, origin, applied).data,
    )


def _without_cpu_patch(applied: Applied) -> Applied:
    """It serves only our own CPU build, which has it. It stays if a patch needs it."""
    wanted = [patch for patch, _ in applied.steps if patch.title != series.CPU_PATCH]
    kept = needs.with_all_needed(wanted, needs.of_series(applied))
    return subset.keep_only(applied, kept)


def _change(applied: Applied, whole: Applied, path: str) -> Change:
    """`whole` is `applied` with the CPU patch, which is the first of a series."""
    steps = [(patch, step[path]) for patch, step in applied.steps if path in step]
    old, new = applied.originals.get(path), steps[-1][1]
    was_executable = bool(old and old.executable)
    (first, cpu), on_cpu = whole.steps[0], []
    left_out = first != applied.steps[0][0]
    if left_out and (before := cpu.get(path)) and (after := whole.changes[path]):
        on_cpu = hunks.between(before.data, after.data)
    return Change(
        [patch.title for patch, _ in steps],
        hunks.between(old.data, new.data) if old and new else [],
        on_cpu,
        new.executable if new and new.executable != was_executable else None,
        record.digest(old.data) if old and not new else None,
    )


def _program() -> dict[str, bytes]:
    """The patcher's code, the locked version of `packaging`, and their licences."""
    found = {
        str(path.relative_to(_TOOLING.parent)): path.read_bytes()
        for pattern in _PROGRAM
        for path in _TOOLING.glob(pattern)
    }
    found["__main__.py"] = found.pop(f"{_TOOLING.name}/patcher/start.py")
    found["LICENSE"] = (paths.ROOT / "LICENSE").read_bytes()
    for file in importlib.metadata.files("packaging") or []:
        if file.suffix == ".py":
            found[str(file)] = file.read_binary()
        elif file.name.startswith("LICENSE"):
            found[f"packaging/{file.name}"] = file.read_binary()
    return found
