"""Whether this Python has the packages that the patched code uses."""

import shlex
from importlib import metadata

from packaging.requirements import Requirement

from ..host.errors import indented
from .bundle import Need

# The last is for an old egg-info, which is one file.
_METADATA_FILES = ("METADATA", "PKG-INFO", "")


def problems(needs: list[Need]) -> str:
    """A message that names each missing or unfit package. Empty if there is none."""
    unmet = {need.tested: found for need in needs if (found := _unmet(need.required))}
    if not unmet:
        return ""
    wanted = [_without_marker(line) for line in unmet]
    lines = [
        f"{line}: {found}" for line, found in zip(wanted, unmet.values(), strict=True)
    ]
    return (
        "The patches need these packages:\n"
        + indented(lines)
        + f"Install them first: pip install {shlex.join(wanted)}\n"
    )


def untested(needs: list[Need]) -> list[str]:
    """A note for each package that will do, in a version outside upstream's range."""
    return [
        f"Note: the patches were tested with {_without_marker(need.tested)}; {found}."
        for need in needs
        if not _unmet(need.required) and (found := _unmet(need.tested))
    ]


def _unmet(line: str) -> str | None:
    """What is installed instead, or None if the requirement is met."""
    wanted = Requirement(line)
    if wanted.marker and not wanted.marker.evaluate():
        return None
    # An upgrade in an image can leave the old version's folder behind, empty.
    found = metadata.distributions(name=wanted.name)
    stated = (d.version for d in found if any(map(d.read_text, _METADATA_FILES)))
    if not (version := next(stated, None)):
        return "not installed"
    if not wanted.specifier or wanted.specifier.contains(version, prereleases=True):
        return None
    return f"{version} is installed"


def _without_marker(line: str) -> str:
    wanted = Requirement(line)
    wanted.marker = None
    return str(wanted)
