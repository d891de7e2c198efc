"""Patches as teams make them: in an installed vLLM, or with any of git's options."""

import shutil
import subprocess
import zipfile

import pytest

from team import diff
from toy import edit, verdicts

COMMANDS = {
    "git in the package": "cd vllm && git diff HEAD",
    "no prefix": "cd vllm && git diff --no-prefix HEAD",
    "colours": "cd vllm && git diff --color HEAD",
    "a mail": "cd vllm && git commit -qm Ours && git format-patch -1 --stdout",
    "absolute": 'diff -ruN -x .git "$PWD/vllm.orig" "$PWD/vllm"',
    "absolute, by git": 'rm -rf vllm/.git; git diff --no-index "$PWD"/vllm{.orig,}',
    "no leading folder": "diff -ruN -x .git vllm.orig vllm",
}


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_a_patch_made_in_site_packages(team, checkout, tmp_path, command):
    site = tmp_path / "site-packages"
    checkout.make("wheel")
    with zipfile.ZipFile(checkout.wheel) as wheel:
        wheel.extractall(site)
    package = site / "vllm"
    shutil.copytree(package, site / "vllm.orig")
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        checkout.git(*step, cwd=package)
    params = (package / "sampling_params.py").read_text().replace("16", "256")
    wanted = {
        "sampling_params.py": params,
        "mask.py": "IDS = [2]\n",
        "new.py": "A = 1\n",
    }
    for name, text in wanted.items():
        (package / name).write_text(text)
    checkout.git("add", ".", cwd=package)
    for key, value in (("user.name", "A team"), ("user.email", "team@example.org")):
        checkout.git("config", key, value, cwd=package)
    made = subprocess.run(["bash", "-c", command], cwd=site, capture_output=True)
    team.add_patch("ours.patch", made.stdout)

    files, before = team.built(), team.snapshot()
    assert {name: files[f"vllm/{name}"] for name in wanted} == wanted
    team.make("tree", "export")
    assert team.snapshot() == before


def test_such_a_patch_is_refreshed(team, checkout):
    team.add_patch("ids.patch", diff("mask.py", "IDS = [1]", "IDS = [2]"))
    checkout.write("patches/files/vllm/mask.py", "A = 1\nB = 2\nIDS = [1]\n")
    assert "Run `make refresh`" in team.refuses("wheel")
    assert verdicts(team.make("refresh")) == {"ids": "merged"}
    assert team.built()["vllm/mask.py"] == "A = 1\nB = 2\nIDS = [2]\n"


def test_only_a_new_file_does_not_say_where_it_belongs(team):
    team.add_patch("new.patch", "--- /dev/null\n+++ b/new.py\n@@ -0,0 +1 @@\n+A = 1\n")
    assert "from the top of that source, as in a/vllm/" in team.refuses("wheel")


@pytest.mark.parametrize(
    ("before", "hunk"),
    [
        ("A = 1\nB = 2", "@@ -1,2 +1,2 @@\n-A = 1\n+A = 0\n B = 2\n"),
        ("A = 1\nB = 2\n", "@@ -1,2 +1,3 @@\n A = 1\n B = 2\n+MINE = 3\n"),
    ],
)
def test_a_last_line_without_a_newline_is_never_joined(team, checkout, before, hunk):
    checkout.write("patches/files/vllm/mask.py", before)
    unended = f"{hunk}\\ No newline at end of file\n"
    team.add_patch("end.patch", edit("vllm/mask.py", unended))
    team.make("wheel")
    checkout.write("patches/files/vllm/mask.py", "A = 1\nB = 2\n# Ours\n")
    assert "Run `make refresh`" in team.refuses("wheel")
    team.checkout.start("refresh", team.variable).communicate()
    merged = (checkout.tree / "vllm/mask.py").read_text().splitlines()
    assert "# Ours" in merged and {"A = 0", "MINE = 3"} & set(merged)
