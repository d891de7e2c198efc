"""`make release`: records the revisions, if their wheels can be built."""

from ..series import released
from ..series.pin import Release
from . import recipe


def make_release(releases: list[Release]) -> None:
    """Record all of them or none. Raises `Failure` as `make wheel` would."""
    series_of = []
    for release in releases:
        # Any host can plan any architecture's wheel; its own is likely in the cache.
        arch = (
            "" if recipe.host() in release.wheels else min(release.wheels, default="")
        )
        series_of.append((release, recipe.plan(release, "cuda", arch).applied))
    released.record(series_of)
