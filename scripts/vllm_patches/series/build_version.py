"""The version that a series builds under. Other code always gives another version.

    0.35.0+patched.3                        the series that was released last
    0.35.0+patched.3.1.h0123456789ab        any other: after 3, and before 4
    0.35.0+patched.3.acme.2.h0123456789ab   with an overlay

PEP 440 sorts a number above any word, so `3.1` also follows `3.cpu` and `3.acme`.
"""

import re
from dataclasses import dataclass

from ..host import files
from . import released, series
from .apply import Applied, apply
from .pin import Release

# The letter keeps a digest of only digits from being read as a number.
_DIGEST = re.compile(r"\.h[0-9a-f]{12}\b")


@dataclass(frozen=True)
class BuildVersion:
    upstream: str
    revision: str
    """Of our series: `3`, or `3.1` if it has changed since then."""
    overlay: str
    """Its label and revision, or nothing."""
    digest: str
    """Empty for a released series without an overlay."""

    def __str__(self) -> str:
        parts = ["patched", self.revision, self.overlay]
        parts += [f"h{self.digest[:12]}"] if self.digest else []
        return f"{self.upstream}+{'.'.join(filter(None, parts))}"


def of(release: Release, applied: Applied) -> BuildVersion:
    """The version of a CUDA wheel that holds `applied`."""
    overlay = release.overlay
    ours = apply(release, series.load(release)) if overlay else applied
    recorded = released.revision_of(release, ours)
    revision = str(recorded or f"{released.next_revision(release) - 1}.1")
    if not overlay:
        digest = "" if recorded else applied.digest
        return BuildVersion(release.version, revision, "", digest)
    digest = files.digest(applied.digest, *map(str, overlay.requires))
    whose = f"{overlay.label}.{overlay.revision}"
    return BuildVersion(release.version, revision, whose, digest)


def without_digest(name: str) -> str:
    """What a version, or a wheel's name, has in common with those of its edits."""
    return _DIGEST.sub("", name)
