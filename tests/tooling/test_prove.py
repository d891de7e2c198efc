import re

import pytest

from toy import edit, mail

TESTS = """
import pytest

def test_masks():
    from vllm.sampler import MASK
    assert MASK

def test_always():
    assert __import__("vllm")

def test_never():
    assert not __import__("vllm")

def test_skipped():
    from vllm.sampler import MASK
    assert MASK
    pytest.skip()

@pytest.fixture
def ids():
    return __import__("vllm.mask")

def test_set_up(ids):
    assert ids
"""
FILE = "tests/engine/test_mask.py"


@pytest.fixture
def checkout(checkout):
    checkout.borrow_pytest()
    checkout.write("patches/0.35.0/series", "mask.patch\n")
    checkout.write(FILE, TESTS)
    checkout.write("tests/engine/test_import.py", "import vllm.mask\n" + TESTS)
    return checkout


def name_test(checkout, test):
    checkout.replace("patches/0.35.0/mask.patch", "Test: Makefile", f"Test: {test}")


def test_a_proof_is_remembered_by_content(checkout):
    name_test(checkout, f"{FILE}::test_masks")
    output = checkout.make("prove")
    assert re.search("mask.patch +fails +passes +proven", output)
    assert "1 of 1 patches proven" in output and output.count("Testing") == 2
    assert "Testing" not in checkout.make("prove", "PATCH=mask")
    checkout.write("patches/files/vllm/mask.py", "IDS = [2]\n")
    assert checkout.make("prove").count("Testing") == 2
    checkout.replace(FILE, "assert MASK", "assert not MASK")
    assert "0 of 1" in checkout.fails("prove")


@pytest.mark.parametrize(
    ("test", "verdict"),
    [
        (f"{FILE}::test_always", "passes +passes +obsolete"),
        (f"{FILE}::test_never", "fails +fails +unproven"),
        (f"{FILE}::test_skipped", "fails +breaks +unproven"),
        (f"{FILE}::test_set_up", "breaks +passes +unproven"),
        ("tests/engine/test_import.py::test_masks", "breaks +passes +unproven"),
    ],
)
def test_what_is_no_proof(checkout, test, verdict):
    name_test(checkout, test)
    assert re.search(f"mask.patch +{verdict}", checkout.fails("prove"))


def test_before_means_with_the_earlier_patches(checkout):
    name_test(checkout, f"{FILE}::test_masks")
    diff = edit("vllm/sampler.py", "@@ -1 +1 @@\n-MASK = True\n+MASK = 2\n")
    checkout.add_patch(
        "again.patch", mail("Again", diff).replace("Makefile", f"{FILE}::test_masks")
    )
    output = checkout.fails("prove")
    assert re.search("again.patch +passes +passes +obsolete", output)
    assert "1 of 2" in output
    assert "No series has a patch 'nope'" in checkout.refuses("prove", "PATCH=nope")
