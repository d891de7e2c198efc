import subprocess
import sys

import pytest

from vllm_patches.checks.junit import outcomes
from vllm_patches.checks.upstream_tests import SIDES, regressions
from vllm_patches.host.errors import Failure

TESTS = """
import os, pytest
PATCHED = os.environ["SIDE"] == "patched"
@pytest.fixture
def broken(): assert not PATCHED
def test_same(): pass
def test_fails_on_both(): assert False
def test_is_fixed(): assert PATCHED
def test_fails(): assert not PATCHED
def test_breaks(broken): pass
@pytest.mark.skipif(PATCHED, reason="")
def test_is_skipped(): pass
if not PATCHED:
    def test_is_gone(): pass
"""


def test_what_counts_as_a_regression(tmp_path):
    (tmp_path / "test_x.py").write_text(TESTS)
    results = []
    for side in SIDES:
        command = [sys.executable, "-m", "pytest", "--junitxml=report.xml"]
        subprocess.run(command, cwd=tmp_path, env={"SIDE": side}, capture_output=True)
        results.append(outcomes(tmp_path / "report.xml"))
    lost = [name.removeprefix("test_x::test_") for name in regressions(*results)]
    assert lost == ["fails", "breaks", "is_skipped", "is_gone"]
    with pytest.raises(Failure, match="nothing was compared"):
        regressions({}, results[1])
