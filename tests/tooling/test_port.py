"""`make port`, from the toy's 0.35.0 to a 0.36.0 that has differences of its own."""

import pytest

from toy import MASK, NUMBERED, edit, line_hunk, mail, verdicts

PORT = ("port", "TO=0.36.0")
OLD, NEW = "patches/0.35.0", "patches/0.36.0"
STATUS = "Upstream-Status: Inappropriate here"


def commit_all(checkout):
    checkout.git("add", "patches", cwd=checkout.root)
    checkout.git("commit", "-qm", "Series", cwd=checkout.root)


def stored(checkout, name):
    return (checkout.root / NEW / name).read_text()


@pytest.fixture(autouse=True)
def target(checkout, publish):
    """It has its own line 8, its own hook in late.patch, and its own patch and file."""
    checkout.git("init", "-q", cwd=checkout.root)
    publish({"vllm/engine.py": NUMBERED.replace("line_8 = 8", "line_8 = 0")})
    checkout.make("bump", "TO=0.36.0")
    checkout.replace(f"{NEW}/late.patch", "'patched'", "'own'")
    checkout.replace(f"{NEW}/mask.patch", "Upstream-Status: Pending", STATUS)
    own = edit("vllm/routes.py", "@@ -1 +1 @@\n-ROUTES = []\n+ROUTES = [1]\n")
    checkout.write(f"{NEW}/own.patch", mail("Own", own, adds=["vllm/own.py"]))
    checkout.write(f"{NEW}/files/vllm/own.py", "OWN = 1\n")
    checkout.replace(f"{NEW}/series", "late", "# Why.\nown.patch\nlate")
    commit_all(checkout)


def test_hooks_headers_and_new_patches(checkout):
    before = checkout.snapshot(NEW)
    checkout.replace(f"{OLD}/mask.patch", "'patched'", "'better'")
    commit_all(checkout)
    checkout.replace(f"{OLD}/mask.patch", "Why.", "A reason.")
    checkout.replace(f"{OLD}/mask.patch", "Pending", "Submitted https://a.example/1")
    commit_all(checkout)
    checkout.move("patches/files/vllm/mask.py", "patches/files/vllm/masks/__init__.py")
    checkout.replace(f"{OLD}/mask.patch", "vllm/mask.py", "vllm/masks/__init__.py")
    hook = edit("vllm/engine.py", line_hunk(20))
    checkout.add_patch("new.patch", mail("New", hook, adds=["vllm/masks/compat.py"]))
    checkout.write(f"{OLD}/files/vllm/masks/compat.py", "A = 1\n")
    source = checkout.snapshot(OLD)
    checkout.make(*PORT)

    mask, after = stored(checkout, "mask.patch"), checkout.snapshot(NEW)
    assert f"{MASK}\n\nA reason.\n\n{STATUS}\nTest: Makefile\nAdds: vllm/masks/" in mask
    assert " line_8 = 0\n" in mask and "+line_10 = 'better'\n" in mask
    assert stored(checkout, "series").endswith("own.patch\nlate.patch\nnew.patch\n")
    assert stored(checkout, "files/vllm/masks/compat.py") == "A = 1\n"
    for name in ("own.patch", "late.patch", "files/vllm/own.py"):
        assert after[name] == before[name]
    assert checkout.problems("series_problems") == ""
    assert "nothing to port" in checkout.make(*PORT)
    checkout.make(*PORT, "SINCE=HEAD~2")
    assert (checkout.snapshot(OLD), checkout.snapshot(NEW)) == (source, after)


def test_reordered_then_merged_then_dropped(checkout):
    checkout.write(f"{OLD}/series", "late.patch\ncpu-build.patch\nmask.patch\n")
    checkout.make(*PORT)
    order = "late.patch\ncpu-build.patch\nmask.patch\n# Why.\nown.patch\n"
    assert stored(checkout, "series") == order

    checkout.replace(
        f"{OLD}/mask.patch",
        "diff --git a/vllm/s",
        f"{line_hunk(30)}diff --git a/vllm/s",
    )
    checkout.replace(f"{OLD}/series", "late.patch\n", "")
    checkout.make(*PORT)
    assert "+line_30 = 'own'\n" in stored(checkout, "mask.patch")
    assert not (checkout.root / NEW / "late.patch").exists()

    checkout.replace(f"{OLD}/series", "mask.patch\n", "")
    checkout.make(*PORT)
    assert stored(checkout, "series") == "cpu-build.patch\n# Why.\nown.patch\n"


def test_a_conflict(checkout):
    checkout.replace(f"{OLD}/late.patch", "'patched'", "'better'")
    checkout.add_patch("new.patch", mail("New", edit("vllm/engine.py", line_hunk(20))))
    before = checkout.snapshot("patches")
    assert verdicts(checkout.fails(*PORT)) == {"late": "conflict vllm/engine.py"}
    checkout.git("rebase", "--abort")
    assert "given up" in checkout.refuses("export")
    assert "rebase --continue" in checkout.fails(*PORT)
    assert checkout.snapshot("patches") == before
    marked = (checkout.tree / "vllm/engine.py").read_text()
    marks = "<<<<<<< HEAD\nline_30 = 'own'\n||||||| base\nline_30 = 'patched'\n"
    marks += "=======\nline_30 = 'better'\n>>>>>>> patch"
    assert marks in marked
    checkout.write("vllm/vllm/engine.py", marked.replace(marks, "line_30 = 'both'"))
    checkout.git("add", "-u")
    checkout.git("rebase", "--continue")
    checkout.make("export")
    assert "+line_30 = 'both'\n" in stored(checkout, "late.patch")
    assert "+line_20 = 'patched'\n" in stored(checkout, "new.patch")
    assert "nothing to port" in checkout.make(*PORT)


def test_without_a_record_the_base_is_the_targets_last_commit(checkout):
    checkout.replace(f"{NEW}/mask.patch", "MASK = True", "MASK = 2")
    commit_all(checkout)
    checkout.make("port", "RELEASE=0.36.0", "TO=0.35.0", "SINCE=HEAD~")
    assert "+MASK = 2\n" in (checkout.release / "mask.patch").read_text()
    (checkout.root / NEW / "ported-from-0.35.0.txt").unlink()
    checkout.replace(f"{OLD}/mask.patch", "'patched'", "'better'")
    commit_all(checkout)
    checkout.make(*PORT)
    assert "+line_10 = 'better'\n" in stored(checkout, "mask.patch")


def test_refusals(checkout):
    for to in ("", "0.35.0", "9"):
        assert "one of: 0.36.0" in checkout.refuses("port", f"TO={to}")
    assert "git fetch --unshallow" in checkout.refuses(*PORT, "SINCE=unknown")
    checkout.write(f"{NEW}/files/vllm/mask.py", "IDS = [2]\n")
    checkout.write(f"{OLD}/files/vllm/moved.py", "IDS = [1]\n")
    checkout.replace(f"{OLD}/mask.patch", "vllm/mask.py", "vllm/moved.py")
    assert "Move 0.36.0's own to their new paths" in checkout.refuses(*PORT)
    checkout.replace(f"{NEW}/release.toml", '"v1"', '"v0"')
    assert "0.36.0 has the V0 engine and 0.35.0 V1" in checkout.refuses(*PORT)
