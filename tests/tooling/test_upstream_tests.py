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


# The toy has no engine: this Python stands in, and upstream's side is given.
COMMAND = """
import pathlib, sys
from vllm_patches.checks import upstream_tests
from vllm_patches.host.errors import Failure
from vllm_patches.series import pin
upstream_tests.engine_env.install = lambda release: pathlib.Path(sys.executable)
upstream_tests._run = lambda release, keyword: [{stock}] * 2
try:
    upstream_tests.test_upstream([pin.load("0.35.0")], {keyword!r})
except Failure as failure:
    print("error:", failure)
"""
OWN = """
import os, pytest
def test_good(): assert os.environ["VLLM_HOST_IP"] == "127.0.0.1"
def test_bad(): assert False
def test_bad_skip(): pytest.skip()
def test_crash(): os._exit(3)
"""


def test_the_tests_for_upstream_must_pass(checkout):
    def run(keyword, **stock):
        return checkout.python(COMMAND.format(keyword=keyword, stock=stock))

    checkout.write("patches/0.35.0/for-upstream/mask/tests/test_mask.py", OWN)
    output = run("good")
    assert "for-upstream  1 passed, 0 failed" in output and "error:" not in output
    output = run("bad", theirs="passed")
    assert "error: 2 of the tests in for-upstream/" in output
    assert "test_mask::test_bad_skip" in output
    assert "error: pytest ended with status 3" in run("crash", theirs="passed")
    assert "nothing was compared" in run("misspelt")
    assert "nothing was compared" in run("good", theirs="failed")
