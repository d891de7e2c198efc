"""`make lock`: names, versions and hashes of everything that gets installed."""

import email
import shutil
import tempfile
import tomllib
import zipfile
from pathlib import Path

from packaging.dependency_groups import resolve_dependency_groups
from packaging.requirements import Requirement

from . import files, project, repack, source, uv, wheel
from .errors import say
from .pin import Release


def lock_tools(upgrade: bool) -> None:
    _compile(_group("tools"), project.TOOLS_LOCK, upgrade)
    _compile(_group("dev"), project.DEV_LOCK, upgrade)


def lock_release(release: Release, upgrade: bool) -> None:
    """Upstream states the requirements: those of its build, then of the CPU wheel."""
    if release.compile_cpu:
        ((_, pyproject),) = source.read(release, ["pyproject.toml"])
        build = tomllib.loads(pyproject.data.decode())["build-system"]["requires"]
        _compile([_on_hosts(r, release) for r in build], release.build_lock, upgrade)

    built = wheel.build(release, "cpu", project.CACHE / "wheels")
    with zipfile.ZipFile(built) as archive:
        metadata = archive.read(f"{repack.dist_info(archive)}/METADATA")
    requires = email.message_from_bytes(metadata).get_all("Requires-Dist", [])
    runtime = [line for line in requires if "extra ==" not in line]
    wanted = runtime + _group("engine" if release.is_v1 else "engine-v0")
    _compile([_on_hosts(r, release) for r in wanted], release.engine_lock, upgrade)


def _group(name: str) -> list[str]:
    pyproject = tomllib.loads((project.ROOT / "pyproject.toml").read_text())
    return list(resolve_dependency_groups(pyproject["dependency-groups"], name))


def _on_hosts(line: str, release: Release) -> str:
    """Limit a requirement to the hosts that the release has wheels for."""
    requirement = Requirement(line)
    marker, requirement.marker = requirement.marker, None
    python = f"== '{release.python}'" if release.python else "< '3.15'"
    machines = " or ".join(f"platform_machine == '{arch}'" for arch in release.wheels)
    hosts = f"sys_platform == 'linux' and python_version {python} and ({machines})"
    return f"{requirement}; {hosts}" + (f" and ({marker})" if marker else "")


def _compile(requirements: list[str], lock: Path, upgrade: bool) -> None:
    say(f"Locking {project.shown(lock)}")
    with tempfile.TemporaryDirectory() as folder:
        wanted, result = Path(folder, "wanted.in"), Path(folder, "result.txt")
        wanted.write_text("\n".join(requirements))
        if lock.exists() and not upgrade:
            shutil.copy(lock, result)  # uv keeps the versions that it finds there
        uv.run(
            "Resolving the requirements",
            *["pip", "compile", str(wanted), "--output-file", str(result)],
            *["--universal", "--python-version", "3.11", "--generate-hashes"],
            *["--no-header", "--no-annotate"],
            # A partial mirror would leave out the hashes of other platforms.
            main_index_only=True,
        )
        files.write(lock, b"# Written by `make lock`.\n" + result.read_bytes())
