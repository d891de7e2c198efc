"""Which engine tests `make test` runs on each release."""

from vllm_patches.checks.testing import own_tests_only
from vllm_patches.series import pin, series


def test_only_an_older_release_of_an_engine_runs_fewer():
    releases = [pin.load(version) for version in ("0.3.3", "0.34.0", "0.35.0")]
    alone, older, newest = releases
    own = {test for patch in series.load(older) for test in patch.tests}
    assert set(own_tests_only(older, releases, "")) == own
    assert own_tests_only(alone, releases, "") == []
    assert own_tests_only(newest, releases, "") == []
    assert own_tests_only(older, [older], "") == []
    assert own_tests_only(older, releases, "vocab") == []
