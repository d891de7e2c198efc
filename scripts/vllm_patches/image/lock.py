"""`make lock`: names, versions and hashes of everything that gets installed."""

import re
import tempfile
import tomllib
from pathlib import Path

from packaging.dependency_groups import resolve_dependency_groups
from packaging.requirements import Requirement

from ..host import files, paths, uv
from ..host.errors import say
from ..series import sdist
from ..series.pin import Release
from ..wheel import recipe
from . import lock_check


def lock(release: Release, upgrade: bool) -> None:
    """Write the lock files of the tools and of the release."""
    _compile(_group("tools"), paths.TOOLS_LOCK, upgrade)
    _compile(_group("dev"), paths.DEV_LOCK, upgrade)
    _lock_release(release, upgrade)


def _lock_release(release: Release, upgrade: bool) -> None:
    """Upstream states the requirements: those of its build, then of each wheel."""
    if release.compile_cpu:
        ((_, pyproject),) = sdist.read(release, ["pyproject.toml"])
        build = tomllib.loads(pyproject.data.decode())["build-system"]["requires"]
        _compile([_on_hosts(r, release) for r in build], release.build_lock, upgrade)

    for device in ("cpu", "cuda") if release.compile_cpu else ("cpu",):
        built = recipe.build(release, device, paths.CACHE / "wheels")
        runtime = lock_check.requirements(built)
        if device == "cpu":
            tested = runtime + _group(f"engine-{release.engine}")
            tested = [_on_hosts(line, release) for line in tested]
            _compile(tested, release.engine_lock, upgrade)
        compiled = recipe.is_compiled(release, device)
        _compile(
            [_on_hosts(line, release) for line in runtime + _group("image")],
            release.image_lock(device),
            upgrade,
            like=release.engine_lock,
            note=f"{lock_check.inputs_line(release)}\n" if compiled else "",
        )


def _group(name: str) -> list[str]:
    pyproject = tomllib.loads((paths.ROOT / "pyproject.toml").read_text())
    return list(resolve_dependency_groups(pyproject["dependency-groups"], name))


def _on_hosts(line: str, release: Release) -> str:
    """Limit a requirement to the hosts that the release has wheels for."""
    requirement = Requirement(line)
    marker, requirement.marker = requirement.marker, None
    python = f"== '{release.python}'" if release.python else "< '3.15'"
    machines = " or ".join(f"platform_machine == '{arch}'" for arch in release.wheels)
    hosts = f"sys_platform == 'linux' and python_version {python} and ({machines})"
    return f"{requirement}; {hosts}" + (f" and ({marker})" if marker else "")


def _compile(
    requirements: list[str],
    lock: Path,
    upgrade: bool,
    like: Path | None = None,
    note: str = "",
) -> None:
    """Resolve the requirements, and write them to `lock`.

    Versions come from `like` where they can, so that what ships was tested.
    """
    say(f"Locking {paths.shown(lock)}")
    with tempfile.TemporaryDirectory() as folder:
        wanted, result = Path(folder, "wanted.in"), Path(folder, "result.txt")
        wanted.write_text("\n".join(requirements))
        # uv keeps the versions that it finds in its output file.
        earlier = _entries(lock) if lock.exists() and not upgrade else {}
        result.write_text(
            "".join((earlier | (_entries(like) if like else {})).values())
        )
        uv.run(
            "Resolving the requirements",
            *["pip", "compile", str(wanted), "--output-file", str(result)],
            *["--universal", "--python-version", "3.11", "--generate-hashes"],
            *["--no-header", "--no-annotate"],
            *(["--no-strip-extras"] if like else []),  # for lock_check
            # A partial mirror would leave out the hashes of other platforms.
            main_index_only=True,
        )
        text = f"# Written by `make lock`.\n{note}{result.read_text()}"
        files.write(lock, text.encode())


def _entries(lock: Path) -> dict[str, str]:
    """Each package's lines."""
    entries: dict[str, str] = {}
    text = files.read_typed(lock) + "\n"
    for found in re.finditer(r"(?m)^(\w[\w.-]*).*\n( .*\n)*", text):
        entries[found[1]] = entries.get(found[1], "") + found[0]
    return entries
