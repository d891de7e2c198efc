"""`make refresh` follows our added files to their new places."""

import os
import shutil
import subprocess
import sys
from difflib import SequenceMatcher, unified_diff

import pytest

from team import SETTINGS, diff
from toy import REPO, edit
from vllm_patches.host import paths
from vllm_patches.series import moved, pin, series

RELEASED = "b92df64"

FIRST, SECOND = ("".join(f"{name}_{n} = {n}\n" for n in range(12)) for name in "ab")
MOVES = """# Old, then new.
vllm/old/whole.py vllm/new/whole.py
vllm/old/whole.py vllm/of_another_engine.py
vllm/old/split.py vllm/new/first.py
vllm/old/split.py vllm/new/second.py
"""


def add(checkout, former, files):
    """mask.patch adds these files in the place of the former ones."""
    for path in former:
        (checkout.root / "patches/files" / path).unlink()
    for path, text in files.items():
        checkout.write(f"patches/files/{path}", text)
    lines = ("".join(f"Adds: {path}\n" for path in each) for each in (former, files))
    checkout.replace("patches/0.35.0/mask.patch", *lines)


def test_moved_and_split_files(team, checkout):
    whole = "from vllm.old.split import a_0\n\nWHOLE = 1\n"
    old = {"vllm/old/split.py": FIRST + SECOND, "vllm/old/whole.py": whole}
    add(checkout, ["vllm/mask.py"], old)
    team.make("tree")
    mine = (FIRST + SECOND).replace("_4 = 4", "_4 = 'mine'")
    changes = {
        "vllm/old/split.py": mine,
        "vllm/old/whole.py": whole.replace(
            "\n\n", "\nfrom vllm.routes import ROUTES\n\n"
        ),
        "vllm/old/acme.py": "from vllm.old.whole import WHOLE\n",
    }
    checkout.commit("Mine", changes)
    team.make("export")
    in_package = edit("old/whole.py", "@@ -3,2 +3,2 @@\n \n-WHOLE = 1\n+WHOLE = 2\n")
    team.add_patch("in-package.patch", in_package)

    whole = whole.replace("old.split", "new.first")
    new = {"first": FIRST, "second": SECOND, "whole": whole}
    add(checkout, old, {f"vllm/new/{name}.py": text for name, text in new.items()})
    checkout.write("patches/moved.txt", MOVES)
    assert "Run `make refresh`" in team.refuses("wheel")
    assert "vllm/old/split.py is now vllm/new/second.py" in team.make("refresh")
    files = team.built()
    assert files["vllm/new/first.py"] + files["vllm/new/second.py"] == mine
    assert files["vllm/new/whole.py"] == (
        "from vllm.new.first import a_0\nfrom vllm.routes import ROUTES\n\nWHOLE = 2\n"
    )
    assert files["vllm/old/acme.py"] == "from vllm.new.whole import WHOLE\n"
    assert "nothing to merge" in team.make("refresh")


def test_an_overlay_that_only_imports_a_moved_file(team, checkout):
    team.add_patch(
        "use.patch", diff("vllm/routes.py", "ROUTES = []", "from vllm.was import IDS")
    )
    checkout.write("patches/moved.txt", "vllm/was.py vllm/mask.py\n")
    assert "has moved: run `make refresh`" in team.refuses("wheel")
    team.make("refresh")
    assert team.built()["vllm/routes.py"] == "from vllm.mask import IDS\n"


def git(*args):
    return subprocess.check_output(["git", *args], cwd=REPO, text=True)


@pytest.mark.parametrize(
    "version", sorted({"0.3.3", "0.34.0", "0.35.0"} & {*pin.versions()})
)
def test_every_released_file_has_a_place_today(version):
    lines = git("grep", "-h", "^Adds:", RELEASED, "--", f"patches/{version}/*.patch")
    today = {path for patch in series.load(pin.load(version)) for path in patch.adds}
    places = moved.load()
    lost = [
        path
        for path in lines.split()[1::2]
        if not today & {path, *places.get(path, [])}
        and not path.endswith("__init__.py")
    ]
    assert lost == []


def test_an_overlay_for_the_released_series(tmp_path):
    """On the real series, in a checkout without history."""
    root, acme = tmp_path / "checkout", tmp_path / "acme"
    for folder in ("scripts", "patches"):
        shutil.copytree(REPO / folder, root / folder)
    path = "vllm/logits_specs/compile/schema/objects.py"
    old = git("show", f"{RELEASED}:patches/files/{path}").splitlines(keepends=True)
    # Among lines that we have not rewritten since: an edit to others is a conflict.
    today = (REPO / "patches/files/vllm/grammars/schema/objects.py").read_text()
    kept = SequenceMatcher(None, old, today.splitlines(True)).find_longest_match()
    middle = kept.a + kept.size // 2
    new = [*old[:middle], "# Ours.\n", *old[middle:]]
    (acme / "0.35.0").mkdir(parents=True)
    (acme / "overlay.toml").write_text(SETTINGS)
    (acme / "0.35.0/series").write_text("ours.patch\n")
    patch = acme / "0.35.0/ours.patch"
    patch.write_text("".join(unified_diff(old, new, f"a/{path}", f"b/{path}")))
    command = [
        sys._base_executable,
        "-I",
        "scripts/run.py",
        "refresh",
        "--release=0.35.0",
    ]
    env = os.environ | {"VLLM_PATCHES_CACHE": str(paths.CACHE)}
    subprocess.run([*command, f"--overlay={acme}"], cwd=root, env=env, check=True)
    shutil.rmtree(root)  # It holds upstream's source, and pytest keeps its folders.
    assert "+++ b/vllm/grammars/schema/objects.py\n" in patch.read_text()
    assert "\n+# Ours.\n" in patch.read_text()
