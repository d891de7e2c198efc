"""Which engine tests `make test` runs on each release."""

from vllm_patches.checks.testing import engine_tests
from vllm_patches.series import pin, series

ALL = ["tests/engine"]


def test_only_an_older_release_of_an_engine_runs_fewer():
    releases = [pin.load(version) for version in ("0.3.3", "0.34.0", "0.35.0")]
    alone, older, newest = releases
    own = {test for patch in series.load(older) for test in patch.tests}
    assert set(engine_tests(older, releases, "")) == own
    assert engine_tests(alone, releases, "") == ALL
    assert engine_tests(newest, releases, "") == ALL
    assert engine_tests(older, [older], "") == ALL
    assert engine_tests(older, releases, "vocab") == ALL
