"""Whether an image's lock file still meets the wheel's requirements."""

import email
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..host import files, paths
from ..host.errors import Failure
from ..series import series
from ..series.apply import apply
from ..series.pin import Release
from ..wheel import recipe, repack

_STATES_REQUIREMENTS = ("pyproject.toml", "requirements", "setup.py")


def requirements(built: Path) -> list[str]:
    """What the wheel needs, less its extras."""
    with zipfile.ZipFile(built) as archive:
        metadata = archive.read(f"{repack.dist_info(archive)}/METADATA")
    requires = email.message_from_bytes(metadata).get_all("Requires-Dist", [])
    return [line for line in requires if "extra ==" not in line]


def inputs_line(release: Release) -> str:
    """Stands for a compiled wheel's requirements, which only its build can tell."""
    changes = apply(release, series.load(release)).changes
    stating = [p for p in sorted(changes) if p.startswith(_STATES_REQUIREMENTS)]
    contents = [file.data for path in stating if (file := changes[path])]
    return f"# Inputs: {files.digest(release.sdist.sha256, *contents)}"


def before_compiling(release: Release, device: str) -> None:
    """Raise `Failure` if the lock was made for other sources of requirements."""
    if inputs_line(release) not in _read(release, device):
        cause = "the pin, or a patch to upstream's requirements, has changed"
        raise _stale(release, device, [cause])


def against(built: Path, release: Release, device: str) -> None:
    """Raise `Failure` unless the lock meets every requirement of the wheel."""
    text = _read(release, device)
    try:
        lines = re.findall(r"(?m)^\s*(\w.*?)[\s\\]*(?:--hash.*|#.*)?$", text)
        locked = {canonicalize_name(r.name): r for r in _here(release, lines)}
    except InvalidRequirement as error:
        raise _stale(release, device, [str(error).partition("\n")[0]]) from None
    unmet = []
    for wanted in _here(release, requirements(built)):
        found = locked.get(canonicalize_name(wanted.name))
        if not found or not _meets(found, wanted):
            unmet.append(f"the wheel needs {wanted}; locked: {found or 'nothing'}")
    if unmet:
        raise _stale(release, device, unmet)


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
    return extras[0] <= extras[1] and all(
        wanted.specifier.contains(pin.version, prereleases=True)
        for pin in locked.specifier
    )


def _read(release: Release, device: str) -> str:
    if not (path := release.image_lock(device)).exists():
        raise _stale(release, device, ["it is missing"])
    return files.read_typed(path)


def _stale(release: Release, device: str, causes: list[str]) -> Failure:
    return Failure(
        f"{paths.shown(release.image_lock(device))} is stale:\n"
        + "".join(f"  {cause}\n" for cause in causes[:5])
        + f"Run `make lock RELEASE={release.version}`."
    )
