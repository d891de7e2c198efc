"""Whether a lock file still meets a wheel's requirements."""

import re
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..host import files, paths
from ..host.errors import Failure, indented
from ..series.pin import Release
from . import recipe


def require(release: Release, lock: Path, requirements: list[str]) -> None:
    """Raise `Failure` unless the lock meets every one of the requirements."""
    if causes := unmet(release, lock, requirements):
        raise _stale(release, lock, causes)


def unmet(release: Release, lock: Path, requirements: list[str]) -> list[str]:
    """A line for each requirement that the lock does not meet."""
    if not lock.exists():
        raise _stale(release, lock, ["it is missing"])
    text = files.read_typed(lock)
    try:
        lines = re.findall(r"(?m)^\s*(\w.*?)[\s\\]*(?:--hash.*|\s#.*)?$", text)
        locked = {canonicalize_name(r.name): r for r in _here(release, lines)}
    except InvalidRequirement as error:
        return [str(error).partition("\n")[0]]
    causes = []
    for wanted in _here(release, requirements):
        found = locked.get(canonicalize_name(wanted.name))
        if not found or not _meets(found, wanted):
            causes.append(f"the wheel needs {wanted}; locked: {found or 'nothing'}")
    return causes


def _here(release: Release, lines: list[str]) -> Iterator[Requirement]:
    """The requirements that hold in the default base image, without their markers."""
    python = release.python or "3.11"
    image = {"python_version": python, "python_full_version": f"{python}.0"}
    for requirement in map(Requirement, lines):
        marker, requirement.marker = requirement.marker, None
        if not marker or marker.evaluate(image | {"platform_machine": recipe.host()}):
            yield requirement


def _meets(locked: Requirement, wanted: Requirement) -> bool:
    extras = [set(map(canonicalize_name, r.extras)) for r in (wanted, locked)]
    return (
        extras[0] <= extras[1]
        and wanted.url in (None, locked.url)
        and all(
            wanted.specifier.contains(pin.version, prereleases=True)
            for pin in locked.specifier
        )
    )


def _stale(release: Release, lock: Path, causes: list[str]) -> Failure:
    whose = "" if lock.is_relative_to(paths.PATCHES) else " with your OVERLAY"
    return Failure(
        f"{paths.shown(lock)} is stale:\n"
        + indented(causes[:5])
        + f"Run `make lock RELEASE={release.version}`{whose}."
    )
