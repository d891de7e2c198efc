import os
import subprocess
import sys

import pytest

from toy import NUMBERED, edit, line_hunk, mail

TEST = """import os

from helper import WANTED
from vllm.sampler import MASK


def test_masks():
    assert MASK == WANTED


def test_a_later_patch():
    assert not os.name
"""
NAMED = "Test: tests/engine/test_mask.py::test_masks"


@pytest.fixture
def checkout(checkout, monkeypatch):
    checkout.write("tests/engine/test_mask.py", TEST)
    checkout.write("tests/engine/helper.py", "WANTED = True\n")
    checkout.write("tests/engine/unrelated.py", "")
    checkout.replace("patches/0.35.0/mask.patch", "Test: Makefile", NAMED)
    # ruff comes from the real checkout's environment: the toy index has none.
    checkout.replace(
        "scripts/vllm_patches/staging/upstream_style.py",
        "venvs.dev()",
        f"Path({sys.executable!r})",
    )
    checkout.make("tree")
    return checkout


def add(checkout, name, diff, more=""):
    text = mail(name.title(), diff).replace("Test: Makefile", NAMED + more)
    checkout.add_patch(f"{name}.patch", text)


def subjects(checkout, name):
    return checkout.git("log", "--format=%s", f"upstream..stage/{name}").splitlines()


def test_a_branch_whose_test_runs(checkout):
    checkout.move("patches/files/vllm/mask.py", "patches/0.35.0/files/vllm/mask.py")
    output = checkout.make("stage", "PATCH=mask")
    assert "sign off" in output and "disclose any AI help" in output
    assert checkout.git("branch", "--show-current") == "patched\n"
    assert subjects(checkout, "mask") == ["[Bugfix] Mask the padding, naïvely"]
    assert checkout.git("log", "-1", "--format=%b", "stage/mask").strip() == "Why."
    assert checkout.git("diff", "--name-only", "upstream", "stage/mask").split() == [
        "tests/mask/helper.py",
        "tests/mask/test_mask.py",
        "vllm/engine.py",
        "vllm/mask.py",
        "vllm/sampler.py",
    ]
    text = (checkout.root / "dist/mask.pull-request.md").read_text()
    assert "### Motivation\n\nWhy.\n" in text and "- [ ] AI assistance" in text

    checkout.git("checkout", "-q", "stage/mask")
    command = output.partition("Test    ")[2].splitlines()[0].split()
    done = subprocess.run(
        [sys.executable, "-m", *command],
        cwd=checkout.tree,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "1 passed" in done.stdout


def test_the_patches_that_it_needs_come_along(checkout):
    again = edit("vllm/sampler.py", "@@ -1 +1 @@\n-MASK = True\n+MASK = 2\n")
    add(checkout, "context", again)
    add(
        checkout, "stated", edit("vllm/engine.py", line_hunk(37)), "\nNeeds: late.patch"
    )
    uses = "@@ -1 +1,3 @@\n+from vllm import mask  # noqa: F401\n+\n line_1 = 1\n"
    add(checkout, "imports", edit("vllm/engine.py", uses))
    for name, needed in [
        ("context", "Mask the"),
        ("imports", "Mask the"),
        ("stated", "late line"),
    ]:
        checkout.make("stage", f"PATCH={name}")
        last, first = subjects(checkout, name)
        assert last == name.title() and needed in first


def test_onto_another_ref(checkout):
    for branch, changes in [
        ("newer", {"vllm/engine.py": "print('a finding of its own')\n" + NUMBERED}),
        ("clash", {"vllm/sampler.py": "MASK = None\n"}),
    ]:
        checkout.git("checkout", "-qb", branch, "upstream")
        checkout.commit(branch, changes)
    checkout.git("checkout", "-q", "patched")
    assert "vllm/sampler.py" in checkout.refuses("stage", "PATCH=mask", "ONTO=clash")
    assert "already has" in checkout.refuses("stage", "PATCH=mask", "ONTO=patched")
    assert "no commit 'nope'" in checkout.refuses("stage", "PATCH=mask", "ONTO=nope")
    checkout.make("stage", "PATCH=mask", "ONTO=newer")
    assert subjects(checkout, "mask")[1:] == ["newer"]


def test_the_users_edits_stay(checkout):
    checkout.make("stage", "PATCH=mask")
    checkout.write("dist/mask.pull-request.md", "mine")
    assert "Kept dist/mask" in checkout.make("stage", "PATCH=mask")
    assert (checkout.root / "dist/mask.pull-request.md").read_text() == "mine"
    checkout.git("checkout", "-q", "stage/mask")
    checkout.commit("Mine", {"vllm/mask.py": "IDS = []\n"})
    assert "not at the branch" in checkout.refuses("export")
    assert "different branch stage/mask" in checkout.fails("stage", "PATCH=mask")
    assert subjects(checkout, "mask")[0] == "Mine"


def test_refusals(checkout):
    assert "cpu-build, mask, late" in checkout.refuses("stage")
    checkout.replace("patches/0.35.0/late.patch", "Pending", "Inappropriate ours")
    assert "not for upstream" in checkout.refuses("stage", "PATCH=late")
    checkout.write("tests/engine/test_mask.py", "")
    assert "it has no test_masks" in checkout.fails("stage", "PATCH=mask")
    checkout.write("tests/engine/test_mask.py", TEST)
    checkout.write("patches/files/vllm/mask.py", "print(1)\n")
    assert "T201" in checkout.fails("stage", "PATCH=mask")
    assert not checkout.git("branch", "--list", "stage/*")
    assert not os.path.exists(checkout.root / "dist")
