"""Type-checks a release's added files against its patched source and real packages."""

import subprocess
from pathlib import Path

from ..host import files, paths, process, venvs
from ..series import added_files, sdist
from ..series.apply import Applied
from ..series.pin import Release
from . import engine_env

_OPTIONS = [
    "--config-file=",
    "--strict",
    "--explicit-package-bases",
    "--no-error-summary",
    # Upstream's files lend their types, and their own findings are not reported.
    "--follow-imports=silent",
    # Upstream and its dependencies are typed only in part.
    "--disable-error-code=import-untyped",
    "--allow-subclassing-any",
    "--allow-untyped-calls",
    "--allow-untyped-decorators",
    "--implicit-reexport",
    "--no-warn-return-any",
]


def problems(release: Release, applied: Applied) -> list[str]:
    """mypy's findings, each under the path where the file is stored."""
    stored = added_files.of_patches(release, [patch for patch, _ in applied.steps])
    ours = sorted(filter(_is_in_package, stored))
    if not ours:
        return []
    command = [str(venvs.dev()), "-Pm", "mypy", *_OPTIONS, *ours]
    command.append(f"--python-executable={engine_env.dependencies(release)}")
    command.append(f"--cache-dir={paths.CACHE / 'mypy' / release.version}")
    with (
        files.exclusive(f"mypy-{release.version}"),
        files.fresh_folder(paths.CACHE / "patched" / release.version) as folder,
    ):
        _write_package(release, applied, folder)
        done = subprocess.run(
            command,
            cwd=folder,
            env=process.environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    if not done.returncode:
        return []
    lines = done.stdout.splitlines()
    found = [
        f"{paths.shown(stored[path])}:{finding}"
        for path, _, finding in (line.partition(":") for line in lines)
        if path in stored
    ]
    # With none, mypy itself has failed, and what it said is the only clue.
    return found or lines or [f"mypy ended with status {done.returncode}."]


def _is_in_package(path: str) -> bool:
    return path.startswith("vllm/") and path.endswith((".py", ".pyi"))


def _write_package(release: Release, applied: Applied, folder: Path) -> None:
    source = dict(sdist.read(release)) | applied.changes
    sdist.place({p: file for p, file in source.items() if _is_in_package(p)}, folder)
