import pytest

from team import INFO, diff
from toy import edit, line_hunk


def new_file(path, line):
    return (
        f"diff --git a/{path} b/{path}\nnew file mode 100644\nindex 0000000..1234567\n"
        f"--- /dev/null\n+++ b/{path}\n@@ -0,0 +1 @@\n+{line}\n"
    )


def commit(number, subject, changes):
    """As `git format-patch` and GitHub write it."""
    return (
        f"From {str(number) * 40} Mon Sep 17 00:00:00 2001\n"
        "From: =?UTF-8?q?Ren=C3=A9?= <fixer@example.org>\n"
        "Date: Tue, 1 Dec 2026 10:00:00 +0000\n"
        f"Subject: [PATCH {number}/2] {subject}\n\nWhy.\nTest: by hand\n---\n"
        f" a file | 2 +-\n\n{changes}-- \n2.50.0\n\n"
    )


# Made on a later upstream: its lines have moved, and one beside them has changed.
LATER = line_hunk(20, at=70).replace("'patched'", "'fixed'").replace("= 23", "= 'new'")
CHANGES = (
    edit("docs/unknown.md", "@@ -1 +1 @@\n-old\n+new\n")
    + new_file("tests/test_fix.py", "def test(untyped): pass")
    + edit("vllm/engine.py", LATER)
    + new_file("vllm/helper.py", "def helper(untyped): pass")
)
FIX = commit(1, "[Bugfix] Mend line 20 (#123)", CHANGES)
NAME = "backport-mend-line-20-123.patch"


def backport(team, text):
    team.checkout.write("../it's a fix", text)
    return ["backport", "FROM=../it's a fix"]


@pytest.mark.parametrize("text", [FIX, "\ufeff" + FIX.replace("\n", "\r\n")])
def test_a_mail(team, text):
    assert "docs/unknown.md, tests/test_fix.py" in team.make(*backport(team, text))
    stored = team.read(f"0.35.0/{NAME}")
    assert stored.startswith(
        "From: René <fixer@example.org>\nSubject: [Bugfix] Mend line 20 (#123)\n"
    )
    assert "\nUpstream-Status: Backport 111111111111\n" in stored
    assert sorted(team.snapshot()) == [
        f"0.35.0/{NAME}",
        "0.35.0/series",
        "overlay.toml",
    ]
    files = team.built()
    assert (
        "line_20 = 'fixed'\nline_21 = 21\nline_22 = 22\nline_23 = 23\n"
        in (files["vllm/engine.py"])
    )
    assert "vllm/helper.py" in files
    assert '"type": "backport"' in files[f"{INFO}/sboms/vllm-patches.cdx.json"]
    assert "exists, and stays as it is" in team.refuses(*backport(team, text))


def test_a_pull_request_of_two_commits_is_one_patch(team):
    again = diff("vllm/helper.py", "def helper(untyped): pass", "helper = 2")
    team.make(
        *backport(
            team,
            FIX
            + commit(
                2, "Review", f"diff --git a/vllm/helper.py b/vllm/helper.py\n{again}"
            ),
        )
    )
    assert team.read("0.35.0/series") == f"{NAME}\n"
    assert "- Review\n" in team.read(f"0.35.0/{NAME}")
    assert team.built()["vllm/helper.py"] == "helper = 2\n"


def test_a_plain_diff_into_our_series_builds_and_lints(checkout):
    checkout.write("../123.diff", CHANGES)
    checkout.make("backport", "FROM=../123.diff")
    assert "Backport 123.diff" in (checkout.release / "backport-123.patch").read_text()
    assert "'fixed'" in checkout.read_wheel("vllm/engine.py")
    assert checkout.problems("series_problems") == ""
    assert list(checkout.snapshot("patches/files")) == ["vllm/mask.py"]
    assert not (checkout.release / "files").exists()


def test_a_conflict_with_one_of_our_patches(team, checkout):
    clash = edit("vllm/engine.py", line_hunk(10).replace("'patched'", "'fixed'"))
    output = team.fails(*backport(team, commit(1, "Clash", clash)))
    assert "conflict  vllm/engine.py" in output and "rebase --continue" in output
    marked = (checkout.tree / "vllm/engine.py").read_text()
    base = "||||||| base\nline_10 = 10\n"
    assert f"line_10 = 'patched'\n{base}=======\nline_10 = 'fixed'\n" in marked
    checkout.git("checkout", "--theirs", "vllm/engine.py")
    checkout.git("add", "-u")
    checkout.git("rebase", "--continue")
    team.make("export")
    engine = team.built()["vllm/engine.py"]
    assert "line_10 = 'fixed'" in engine and "line_30 = 'patched'" in engine


def test_skipping_a_first_commit_leaves_other_patches_alone(team, checkout):
    team.add_patch("mine.patch", mine := edit("vllm/engine.py", line_hunk(20)))
    clash = edit("vllm/engine.py", line_hunk(10).replace("'patched'", "'fixed'"))
    rest = diff("vllm/routes.py", "ROUTES = []", "ROUTES = [1]")
    team.fails(*backport(team, commit(1, "Clash", clash) + commit(2, "Rest", rest)))
    checkout.git("rebase", "--skip")
    team.make("export")
    assert team.read("0.35.0/mine.patch") == mine
    assert "+ROUTES = [1]" in team.read("0.35.0/backport-clash.patch")


def test_a_conflicts_marks_reach_no_wheel(team, checkout):
    team.write("0.35.0/files/vllm/tuned.json", "1\n")
    team.fails(*backport(team, diff("vllm/tuned.json", "0", "2")))
    checkout.git("add", "-u")
    checkout.git("rebase", "--continue")
    assert "a conflict in vllm/tuned.json, line 1" in team.refuses("export")


def test_a_fix_that_is_there_already(team):
    there = commit(1, "Late", edit("vllm/engine.py", line_hunk(30)))
    assert "has this fix already" in team.make(*backport(team, there))
    draft = line_hunk(30).replace("'patched'", "'draft'")
    revised = line_hunk(30).replace("30 = 30", "30 = 'draft'")
    both = (commit(1, "Late", edit("vllm/engine.py", h)) for h in (draft, revised))
    assert "has this fix already" in team.make(*backport(team, "".join(both)))
    assert list(team.snapshot()) == ["overlay.toml"]


def test_lint_finds_a_name_that_only_the_fixs_base_had(team, checkout):
    checkout.borrow_ruff()
    team.make(*backport(team, FIX.replace("'fixed'", "math.pi")))
    assert "Undefined name `math` in vllm/engine.py, line 20" in team.fails("lint")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<!DOCTYPE html>\n<html>\n", "holds no diff"),
        ("", "holds no diff"),
        (new_file("tests/test_a.py", "a = 1"), "changes only tests, docs"),
        (diff("requirements/test/cuda.txt", "a==1", "a==2"), "changes only tests"),
        (FIX[: FIX.index("+line_20")], "is damaged"),
        (
            commit(
                1, "Kernel", edit("csrc/attention.cu", "@@ -1 +1 @@\n-// tuned\n+//\n")
            ),
            "a fix, line 11: it changes csrc/attention.cu",
        ),
    ],
)
def test_refusals(team, text, message):
    assert message in team.refuses(*backport(team, text))


def test_a_fix_whose_place_cannot_be_found(team):
    output = team.fails(*backport(team, edit("vllm/newer.py", line_hunk(20))))
    assert "it changes vllm/newer.py, which this release does not have" in output
    bare = edit("vllm/engine.py", "@@ -20,0 +21 @@\n+new = 1\n")
    assert "without -U0" in team.fails(*backport(team, bare))
    hunk = line_hunk(20, at=70).replace("@@ line_16 = 16", "@@ def newer():")
    output = team.fails(*backport(team, edit("vllm/engine.py", hunk)))
    assert "unsure\n  hunk #1 fits only outside `newer`" in output


def test_no_such_file(team):
    assert "There is no file 1.patch" in team.refuses("backport", "FROM=1.patch")
