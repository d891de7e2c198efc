"""`make release`: gives each changed series a revision, if its wheel can be built."""

from ..series import released
from ..series.pin import Release
from . import recipe


def make_release(releases: list[Release]) -> None:
    """Record all of them or none. Raises `Failure` as `make wheel` would."""
    released.record([(r, recipe.plan_on_any_host(r).applied) for r in releases])
