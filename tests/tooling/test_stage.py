import os
import shutil
import subprocess
import sys

import pytest

from test_own_files import publish
from toy import NUMBERED, edit, line_hunk, mail

EXTRAS, OWN = "patches/for-upstream", "patches/0.35.0/for-upstream"
TEST = """from vllm.sampler import MASK


def test_masks():
    assert MASK
"""
HOW = "```python\nimport vllm\n\n\n## Result: a mask\n```"
TEXT = f"""## Problem

Padding is sampled.

## Change

It is masked.

## How to try it

{HOW}
"""


@pytest.fixture
def checkout(checkout):
    checkout.write(f"{EXTRAS}/mask/tests/test_mask.py", TEST)
    checkout.write(f"{EXTRAS}/mask/docs/mask.md", "# Mask\n")
    checkout.write(f"{EXTRAS}/mask/pull-request.md", TEXT)
    checkout.borrow_ruff()
    return checkout


def add(checkout, name, diff, more=""):
    text = mail(name.title(), diff).replace("Test: Makefile", f"Test: Makefile{more}")
    checkout.add_patch(f"{name}.patch", text)


def subjects(checkout, name):
    return checkout.git("log", "--format=%s", f"upstream..stage/{name}").splitlines()


def changed(checkout, commit):
    return checkout.git("show", "--name-only", "--format=", commit).split()


def lint(checkout, function="problems"):
    return checkout.python(
        "from vllm_patches.checks import for_upstream_rules\n"
        f"print(*for_upstream_rules.{function}(), sep='\\n')"
    ).splitlines()


def test_a_branch_whose_test_runs(checkout):
    bug = "Bug: https://example.org/1\nTest:"
    checkout.replace("patches/0.35.0/mask.patch", "Test:", bug)
    checkout.write(f"{EXTRAS}/mask/pull-request.md", TEXT.replace("\n", "\r\n"))
    output = checkout.make("stage", "PATCH=mask")
    assert "sign off" in output and "disclose any AI help" in output
    assert "will not merge" not in output
    assert checkout.git("branch", "--show-current") == "patched\n"
    assert subjects(checkout, "mask") == ["[Bugfix] Mask the padding, naïvely"]
    body = checkout.git("log", "-1", "--format=%b", "stage/mask")
    assert body.strip() == "Why.\n\nBug: https://example.org/1"
    assert changed(checkout, "stage/mask") == [
        "docs/mask.md",
        "tests/test_mask.py",
        "vllm/engine.py",
        "vllm/mask.py",
        "vllm/sampler.py",
    ]
    # The toy's template has no heading for the change.
    text = (checkout.root / "dist/mask.pull-request.md").read_text()
    *told, duplicate, evaluation, assistance, credit, review, box = text.split("\n\n")
    assert told == [
        "Title: [Bugfix] Mask the padding, naïvely",
        "### Motivation",
        "Padding is sampled.",
        "Reports:",
        "- https://example.org/1",
        "It is masked.",
        "### Result",
        *HOW.split("\n\n"),
        "Its tests:",
        "```sh\npytest tests/test_mask.py\n```",
        "TODO: run this, and paste pytest's summary with its time, and the commit.",
    ]
    for statement, topic in [
        (duplicate, "duplicates none"),
        (evaluation, "model evaluation"),
        (assistance, "AI assistance"),
        (credit, "Co-authored-by"),
        (review, "every changed line"),
    ]:
        assert statement.startswith("TODO: ") and topic in statement
    assert box == "- [ ] AI assistance was used\n"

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
    add(checkout, "rewrites", again)
    add(
        checkout, "stated", edit("vllm/engine.py", line_hunk(37)), "\nNeeds: late.patch"
    )
    uses = "@@ -1 +1,3 @@\n+from vllm import mask  # noqa: F401\n+\n line_1 = 1\n"
    add(checkout, "imports", edit("vllm/engine.py", uses))
    for name, needed in [
        ("rewrites", "Mask the"),
        ("imports", "Mask the"),
        ("stated", "late line"),
    ]:
        checkout.make("stage", f"PATCH={name}")
        last, first = subjects(checkout, name)
        assert last == name.title() and needed in first
        text = (checkout.root / f"dist/{name}.pull-request.md").read_text()
        assert f"\n- {first}\n" in text
    assert "tests/test_mask.py" in changed(checkout, "stage/rewrites~")
    assert changed(checkout, "stage/rewrites") == ["vllm/sampler.py"]


def test_an_init_without_code_is_no_need_and_comes_along(checkout):
    init, rule = "vllm/limits/__init__.py", "vllm/limits/rule.py"
    checkout.write(f"patches/files/{init}", '"""Limits."""\n')
    checkout.write(f"patches/files/{rule}", "MOST = 1\n")
    checkout.replace("patches/0.35.0/mask.patch", "Adds:", f"Adds: {init}\nAdds:")
    uses = "@@ -1 +1,3 @@\n+import vllm.limits.rule  # noqa: F401\n+\n line_1 = 1\n"
    checkout.add_patch("rule.patch", mail("Rule", edit("vllm/engine.py", uses), [rule]))
    assert "no other patch" in checkout.make("stage", "PATCH=rule")
    assert changed(checkout, "stage/rule") == ["vllm/engine.py", init, rule]

    checkout.git("branch", "-D", "stage/rule")
    checkout.write(f"patches/files/{init}", '"""Limits."""\n\nLEAST = 0\n')
    assert "Needs   mask.patch" in checkout.make("stage", "PATCH=rule")


def test_a_neighbour_stays_out_and_what_is_missing_is_named(checkout):
    hunk = line_hunk(11).replace(" line_10 = 10", " line_10 = 'patched'")
    text = mail("[Feature] Next door", edit("vllm/engine.py", hunk))
    checkout.add_patch("next.patch", text)
    output = checkout.make("stage", "PATCH=next")
    assert subjects(checkout, "next") == ["[Feature] Next door"]
    assert checkout.git("show", "stage/next:vllm/engine.py") == NUMBERED.replace(
        "line_11 = 11", "line_11 = 'patched'"
    )
    for place in ("tests/", "docs/", "pull-request.md"):
        assert f"{EXTRAS}/next/{place}" in output
    text = (checkout.root / "dist/next.pull-request.md").read_text()
    assert "### Motivation\n\nWhy.\n\nTODO" in text and "TODO: add tests" in text


def test_onto_another_ref(checkout):
    add(
        checkout, "stated", edit("vllm/engine.py", line_hunk(37)), "\nNeeds: late.patch"
    )
    checkout.make("tree")
    merged = NUMBERED.replace("line_30 = 30", "line_30 = 'patched'")
    for branch, changes in [
        ("newer", {"vllm/engine.py": "print('a finding of its own')\n" + merged}),
        ("clash", {"vllm/sampler.py": "MASK = None\n"}),
    ]:
        checkout.git("checkout", "-qb", branch, "upstream")
        checkout.commit(branch, changes)
    checkout.git("checkout", "-q", "patched")
    assert "vllm/sampler.py" in checkout.refuses("stage", "PATCH=mask", "ONTO=clash")
    assert "already has" in checkout.refuses("stage", "PATCH=mask", "ONTO=patched")
    assert "no commit 'nope'" in checkout.refuses("stage", "PATCH=mask", "ONTO=nope")
    assert "no other patch" in checkout.make("stage", "PATCH=stated", "ONTO=newer")
    assert subjects(checkout, "stated") == ["Stated", "newer"]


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
    add(checkout, "top", edit("vllm/engine.py", line_hunk(37)), "\nNeeds: mask.patch")
    assert "cpu-build, mask, late" in checkout.refuses("stage")
    checkout.replace("patches/0.35.0/late.patch", "Pending", "Inappropriate ours")
    assert "not for upstream" in checkout.refuses("stage", "PATCH=late")
    checkout.write(f"{EXTRAS}/top/tests/test_mask.py", TEST)
    assert "already has tests/test_mask.py" in checkout.fails("stage", "PATCH=top")
    # An earlier commit is checked too, with its tests.
    checkout.write(f"{EXTRAS}/mask/tests/test_mask.py", "print(1)\n")
    output = checkout.fails("stage", "PATCH=top")
    assert "reject mask.patch" in output and "test_mask.py:1:1: T201" in output
    checkout.write(f"{EXTRAS}/mask/tests/test_mask.py", "a  = 1\n")
    assert "Not formatted" in checkout.fails("stage", "PATCH=top")
    assert not checkout.git("branch", "--list", "stage/*")
    assert not os.path.exists(checkout.root / "dist")


def test_a_duplicate_is_not_staged(checkout):
    url, late = "https://example.org/vllm/pull/7", "patches/0.35.0/late.patch"
    add(checkout, "top", edit("vllm/engine.py", line_hunk(37)), "\nNeeds: late.patch")
    checkout.replace(late, "Test:", f"Duplicates: {url}\nTest:")
    assert "Duplicates" not in checkout.problems("series_problems")
    output = checkout.refuses("stage", "PATCH=late")
    assert f"duplicates {url}" in output and "Support that one instead" in output
    assert not checkout.tree.exists() and not (checkout.root / "dist").exists()
    output = checkout.make("stage", "PATCH=top")
    assert f"late.patch is needed, but duplicates {url}" in output
    assert "Duplicates" not in checkout.git("log", "stage/top")
    checkout.replace(late, url, "#7")
    assert "a pull request, not '#7'" in checkout.problems("series_problems")


@pytest.mark.parametrize(
    ("kind", "size", "is_gap"),
    [("Bugfix", 249, False), ("Bugfix", 250, True), ("Feature", 250, False)],
)
def test_the_size_counts_what_is_needed_and_no_tests(checkout, kind, size, is_gap):
    """The patch that it needs, and its own hook, each change one line."""
    checkout.write("patches/files/vllm/big.py", "a = 1\n" * (size - 4))
    checkout.write(f"{EXTRAS}/big/tests/test_big.py", TEST)
    checkout.write(f"{EXTRAS}/big/docs/big.md", "# Big\n")
    text = mail(f"[{kind}] Big", edit("vllm/engine.py", line_hunk(37)), ["vllm/big.py"])
    checkout.add_patch("big.patch", text.replace("Adds:", "Needs: late.patch\nAdds:"))
    output = checkout.make("stage", "PATCH=big")
    assert f"Size    {size} lines" in output
    assert ("Upstream wants under 250" in output) == is_gap


def test_the_newest_release_shares_the_folder_unless_it_has_its_own(checkout, index):
    publish(index, "0.36.0")
    checkout.make("bump", "TO=0.36.0")
    assert not (checkout.root / "patches/0.36.0/for-upstream").exists()
    checkout.write(f"{OWN}/mask/tests/test_own.py", TEST)
    assert lint(checkout) == lint(checkout, "unused") == []
    output = checkout.make("stage", "PATCH=mask")
    assert "for 0.36.0" in output and "pytest tests/test_mask.py\n" in output
    checkout.git("branch", "-D", "stage/mask")
    output = checkout.make("stage", "PATCH=mask", "RELEASE=0.35.0")
    assert "for 0.35.0" in output and "pytest tests/test_own.py\n" in output

    checkout.replace("patches/0.36.0/mask.patch", "Pending", "Inappropriate ours")
    (unused,) = lint(checkout, "unused")
    assert unused.startswith(f"{EXTRAS}/mask: not the folder of a patch that goes")


def test_a_series_without_the_folder(checkout):
    shutil.rmtree(checkout.root / EXTRAS)
    assert lint(checkout) == lint(checkout, "unused") == []
    assert "mask.patch has no tests" in checkout.make("stage", "PATCH=mask")
    assert "vllm/mask.py" in changed(checkout, "stage/mask")


def test_lint_names_what_is_malformed(checkout):
    assert lint(checkout) == lint(checkout, "unused") == []
    checkout.write(f"{EXTRAS}/gone/pull-request.md", TEXT)
    checkout.write(f"{EXTRAS}/cpu-build/vllm/more.py", "")
    checkout.write(f"{EXTRAS}/late/tests/test_mask.py", TEST)
    (gone,), (stray, taken) = lint(checkout, "unused"), lint(checkout)
    assert gone.startswith(f"{EXTRAS}/gone: not the folder of a patch")
    assert stray.startswith(f"{EXTRAS}/cpu-build/vllm/more.py: only tests/")
    assert taken.startswith(f"{EXTRAS}/late/tests/test_mask.py: mask.patch already")

    for text, cause in [
        ("", "It has: none"),
        (f"# Title\n{TEXT}", "nothing above them"),
        (TEXT.replace("## Change", "## Fix"), "It has: Problem, Fix, How to try it"),
        (TEXT.replace("It is masked.", ""), "`## Change` is empty"),
    ]:
        checkout.write(f"{EXTRAS}/mask/pull-request.md", text)
        last = lint(checkout)[-1]
        assert last.startswith(f"{EXTRAS}/mask/pull-request.md: ") and cause in last
