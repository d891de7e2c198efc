"""Which copies a series suits, and the version that it gives them."""

import re

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from ..host.errors import Failure
from .bundle import Series
from .hunks import Mismatch


def patched(installed: str, series: Series, dev_build: bool) -> str:
    """The patched copy's version. Raises `Failure` if the series does not suit it.

    `0.35.0+rocm700` becomes `0.35.0+patched.3.inplace.rocm700`. vLLM looks for `cpu`
    in it, so the label stays. `inplace` keeps it from being taken for our wheel's.
    """
    ours = Version(series.version)
    try:
        theirs = Version(installed)
    except InvalidVersion:
        raise Failure(
            f"The installed vLLM states no valid version: {installed!r}. Reinstall it."
        ) from None
    if (theirs.local or "").startswith("patched."):
        raise Failure(
            f"vLLM {theirs} is a wheel that has the patches built in. Install a newer "
            "such wheel to update it, or upstream's to use this patcher."
        )
    if theirs.is_prerelease and not dev_build:
        raise Failure(
            f"vLLM {theirs} is a development build, and these patches are for "
            f"{ours.public}. If it was built from that release, run "
            "`apply --dev-build`, and test the result."
        )
    if not theirs.is_prerelease and Version(theirs.base_version) != Version(
        ours.public
    ):
        raise Failure(
            f"The installed vLLM is {theirs}, and these patches are for {ours.public}. "
            "Install that, or choose another RELEASE= for `make patcher`."
        )
    label = ".".join(filter(None, [ours.local, "inplace", theirs.local]))
    return f"{theirs.public}+{label}"


def check_upgrade(applied: Series, series: Series) -> None:
    """Raise `Failure` if the series is for another release, or would undo some work."""
    if applied.release != series.release:
        raise Failure(
            f"The applied patches are for vLLM {applied.release}, and these are for "
            f"{series.release}. Install that, or choose another RELEASE= for "
            "`make patcher`."
        )
    if applied.overlay not in ("", series.overlay):
        cause = f"has {applied.overlay}'s overlay, which this patcher lacks"
    elif (
        applied.revision > series.revision
        or applied.overlay_revision > series.overlay_revision
    ):
        cause = f"is newer than this patcher's {series.version}"
    else:
        return
    raise Failure(
        f"The applied series, {applied.version}, {cause}. To replace it all the same, "
        "run `revert` first."
    )


def in_source(source: bytes, version: str) -> bytes:
    """The file that sets `__version__`, with that version. Its tuple stays."""
    pattern = rb"""(?m)^(__version__\b[^'"\n]*=\s*['"])[^'"\n]*"""
    text, count = re.subn(pattern, rb"\g<1>" + version.encode(), source)
    if count != 1:
        raise Mismatch("it does not set __version__ to one string")
    return text


def in_metadata(metadata: bytes, version: str, changed: dict[str, list[str]]) -> bytes:
    """METADATA with that version, and these requirements for these packages."""
    head, *description = re.split(rb"(\r?\n\r?\n|\r?\n\Z)", metadata, maxsplit=1)
    stated = f"Version: {version}".encode()
    head = re.sub(rb"(?m)^Version:[^\r\n]*", stated, head, count=1)
    lines = [line for line in head.split(b"\n") if _required(line) not in changed]
    lines += [f"Requires-Dist: {r}".encode() for new in changed.values() for r in new]
    return b"".join([b"\n".join(lines), *description])


def _required(line: bytes) -> str | None:
    """The package that a line of METADATA requires, other than for an extra."""
    key, _, value = line.decode(errors="replace").partition(":")
    if key != "Requires-Dist" or "extra ==" in value:
        return None
    try:
        return canonicalize_name(Requirement(value.strip()).name)
    except InvalidRequirement:
        return None
