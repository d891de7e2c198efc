import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest

from toy import MASK, NUMBERED, REPO, SDIST, snapshot

CACHES = shutil.ignore_patterns("__pycache__")


@pytest.fixture
def checkout(checkout):
    checkout.make("tree")
    return checkout


def changed(checkout, *commands):
    """The files under patches/ that these commands change."""
    before = checkout.snapshot("patches")
    for command in commands:
        checkout.make(command)
    after = checkout.snapshot("patches")
    return {path for path in before | after if before.get(path) != after.get(path)}


def commit_every_kind_of_change(checkout):
    checkout.git("mv", "vllm/sampler.py", "vllm/renamed.py")
    checkout.commit(
        "[Core] Rename the sampler!", {"vllm/windows.py": "a = 1\r\nb = 3\r\n"}
    )
    checkout.write("vllm/vllm/tool.sh", "true")
    (checkout.tree / "vllm/tool.sh").chmod(0o755)
    (checkout.tree / "vllm/engine.py").chmod(0o755)
    checkout.commit("Add files\n\nPatch-Name: tool", {"vllm/empty.py": ""})


def test_one_commit_per_patch(checkout):
    subjects = checkout.git("log", "--format=%s", "upstream..").splitlines()
    assert subjects == ["Change a late line", MASK, "[CPU] Build anywhere"]
    assert checkout.git("show", "upstream:vllm/_version.py")  # though ignored
    assert not changed(checkout, "export", "tree", "export")


def test_editing_one_patch_leaves_the_others_alone(checkout):
    early = NUMBERED.replace("= 10\n", "= 'again'\n").replace("= 30\n", "= 'patched'\n")
    checkout.amend(MASK, {"vllm/engine.py": early, "vllm/mask.py": "IDS = [2]\n"})
    assert changed(checkout, "export") == {"0.35.0/mask.patch", "files/vllm/mask.py"}
    assert not changed(checkout, "export")


def test_every_kind_of_change_survives_a_round_trip(checkout):
    (checkout.release / "series").write_text(
        "# first\ncpu-build.patch\nmask.patch # why\nlate.patch\n"
    )
    checkout.make("tree")
    commit_every_kind_of_change(checkout)
    checkout.make("export")
    assert (checkout.release / "series").read_text() == (
        "# first\ncpu-build.patch\nmask.patch # why\nlate.patch\n"
        "rename-the-sampler.patch\ntool.patch\n"
    )
    expected = checkout.snapshot("vllm")
    shutil.rmtree(checkout.tree)
    assert not changed(checkout, "tree", "export")
    assert checkout.snapshot("vllm") == expected
    checkout.make("wheel")
    with zipfile.ZipFile(checkout.wheel) as wheel:
        assert "vllm/sampler.py" not in wheel.namelist()
        assert wheel.read("vllm/windows.py") == b"a = 1\r\nb = 3\r\n"


def test_dropping_a_commit_removes_its_files(checkout):
    checkout.git("rebase", "-q", "--onto", "HEAD~2", "HEAD~1")
    assert changed(checkout, "export") == {
        "0.35.0/series",
        "0.35.0/mask.patch",
        "files/vllm/mask.py",
    }


def test_git_am_reads_a_patch(checkout):
    checkout.git("checkout", "-q", "upstream")
    checkout.git("am", "-qk", checkout.release / "mask.patch")
    assert checkout.git("log", "-1", "--format=%s").strip() == MASK


class TestAPatchFromGitAm:
    """`git am` applies the diff, and knows nothing of the files that `Adds:` names."""

    @pytest.fixture(autouse=True)
    def saved(self, checkout, tmp_path):
        checkout.git("rebase", "-q", "--onto", "HEAD~2", "HEAD~1")
        return shutil.copy(checkout.release / "mask.patch", tmp_path)

    @pytest.mark.parametrize("options", [["-k"], []])
    def test_it_keeps_its_file_and_its_name(self, checkout, saved, options):
        checkout.git("am", "-q", *options, saved)
        assert changed(checkout, "export") <= {"0.35.0/series", "0.35.0/mask.patch"}
        assert f"Subject: {MASK}\n" in (checkout.release / "mask.patch").read_text()
        assert (checkout.release / "series").read_text().endswith("mask.patch\n")
        assert not changed(checkout, "export", "tree", "export")
        assert (checkout.tree / "vllm/mask.py").read_text() == "IDS = [1]\n"
        assert checkout.read_wheel("vllm/mask.py") == "IDS = [1]\n"

    def test_a_file_that_is_nowhere(self, checkout, saved):
        checkout.make("export")
        checkout.git("am", "-qk", saved)
        assert "vllm/mask.py. Add the file" in checkout.refuses("export")
        checkout.amend(MASK, {"vllm/mask.py": "IDS = [5]\n"})
        checkout.make("export")
        assert checkout.read_wheel("vllm/mask.py") == "IDS = [5]\n"


def test_a_file_can_still_be_taken_out_of_its_commit(checkout):
    (checkout.tree / "vllm/mask.py").unlink()
    checkout.amend(MASK, {})
    assert changed(checkout, "export") == {"0.35.0/mask.patch", "files/vllm/mask.py"}


def quilt_tree(sdist, release, folder):
    with tarfile.open(sdist) as tar:
        tar.extractall(folder, filter="data")
    (tree,) = folder.iterdir()
    engine = tomllib.loads((release / "release.toml").read_text())["engine"]
    stores = [release / "files", *map(release.with_name, (f"files-{engine}", "files"))]
    for patch in release.glob("*.patch"):
        for line in patch.read_text().splitlines():
            if line.startswith("Adds: "):
                (tree / line[6:]).parent.mkdir(parents=True, exist_ok=True)
                places = [folder / line[6:] for folder in stores]
                shutil.copy(next(filter(Path.exists, places)), tree / line[6:])
    assert shutil.which("quilt"), "This test needs quilt. Install it."
    output = subprocess.check_output(
        ["quilt", "--quiltrc", "-", "push", "-a", "--fuzz=0"],
        cwd=tree,
        env=os.environ
        | {"QUILT_PATCHES": str(release), "QUILT_PATCH_OPTS": "--binary"},
        text=True,
    )
    assert "offset" not in output
    return snapshot(tree)


def test_quilt_gives_the_same_tree(checkout, tmp_path):
    commit_every_kind_of_change(checkout)
    checkout.make("export")
    sdist = checkout.root / ".cache/downloads" / SDIST
    assert quilt_tree(sdist, checkout.release, tmp_path / "q") == checkout.snapshot(
        "vllm"
    )


@pytest.mark.parametrize("release", sorted(REPO.glob("patches/*/series")), ids=str)
def test_the_real_series_round_trips_and_quilt_agrees(tmp_path, release):
    release, copy = release.parent, tmp_path / "copy"
    for name in ("scripts", "patches"):
        shutil.copytree(REPO / name, copy / name, ignore=CACHES)
    cache = REPO / (os.environ.get("VLLM_PATCHES_CACHE") or ".cache")
    for command in ("tree", "export"):
        subprocess.run(
            [
                sys._base_executable,
                "scripts/run.py",
                command,
                "--release",
                release.name,
            ],
            cwd=copy,
            env=os.environ | {"VLLM_PATCHES_CACHE": str(cache)},
            check=True,
        )
    assert snapshot(copy / "patches") == snapshot(REPO / "patches")
    sdist = cache / "downloads" / f"vllm-{release.name}.tar.gz"
    assert quilt_tree(sdist, release, tmp_path / "q") == snapshot(copy / "vllm")


class TestNoWorkIsLost:
    @pytest.mark.parametrize("path", ["vllm/engine.py", "vllm/untracked.py"])
    def test_uncommitted(self, checkout, path):
        checkout.write(f"vllm/{path}", "mine\n")
        for command in ("tree", "export"):
            assert path in checkout.refuses(command)

    def test_unexported(self, checkout):
        checkout.commit("Mine", {"vllm/sampler.py": "mine\n"})
        assert "not exported" in checkout.refuses("tree")
        checkout.git("checkout", "-q", "upstream")
        assert "commits on patched" in checkout.refuses("tree")
        assert "checkout patched" in checkout.refuses("export")

    def test_a_reworded_message(self, checkout):
        checkout.git("commit", "-q", "--amend", "-m", "Better words")
        assert "not exported" in checkout.refuses("tree")

    def test_a_rebase_in_progress(self, checkout):
        with pytest.raises(subprocess.CalledProcessError):
            checkout.git("rebase", "--exec", "false", "upstream")
        for command in ("tree", "export"):
            assert "in a rebase" in checkout.refuses(command)

    def test_a_detached_head_inside_the_series(self, checkout):
        checkout.git("checkout", "-q", "HEAD~1")
        assert "checkout patched" in checkout.refuses("export")

    def test_a_folder_of_someone_elses(self, checkout):
        shutil.rmtree(checkout.tree / ".git")
        assert "not made by `make tree`" in checkout.refuses("tree")

    def test_branches_and_stashes_stay(self, checkout):
        checkout.git("branch", "mine")
        checkout.write("vllm/vllm/engine.py", "mine\n")
        checkout.git("stash", "-q")
        checkout.make("tree")
        assert checkout.git("stash", "list") and checkout.git(
            "branch", "--list", "mine"
        )

    def test_an_edit_under_patches_stays(self, checkout):
        checkout.write("patches/files/vllm/mask.py", "IDS = [3]\n")
        checkout.commit("Mine", {"vllm/sampler.py": "mine\n"})
        assert changed(checkout, "export") == {"0.35.0/series", "0.35.0/mine.patch"}
        assert not changed(checkout, "export", "tree")
        assert (checkout.tree / "vllm/mask.py").read_text() == "IDS = [3]\n"

    def test_an_edit_on_both_sides(self, checkout):
        checkout.write("patches/files/vllm/mask.py", "IDS = [3]\n")
        checkout.amend(MASK, {"vllm/mask.py": "IDS = [4]\n"})
        assert "patches/files/vllm/mask.py" in checkout.refuses("export")

    def test_a_broken_series_leaves_the_tree(self, checkout):
        patch = checkout.release / "late.patch"
        patch.write_text(patch.read_text().replace("-line_30", "-other"))
        assert "late.patch does not apply" in checkout.refuses("tree")


@pytest.mark.parametrize(
    ("message", "changes", "refusal"),
    [
        (f"fixup! {MASK}", {"vllm/sampler.py": "x\n"}, "not folded in"),
        ("Later", {"vllm/mask.py": "x\n"}, "an earlier patch adds whole"),
        ("Mask", {"vllm/sampler.py": "x\n"}, "Two commits would be mask.patch"),
        ("Only add", {"vllm/new.py": "x\n"}, "empty diff"),
        ("Markers", {"vllm/sampler.py": "a = 1\n=======\n"}, "sampler.py, line 2"),
        ("Again\n\nAdds: vllm/mask.py", {"vllm/sampler.py": "x\n"}, "would both add"),
        ("Binary", {"csrc/attention.cu": "\0"}, "binary file"),
        ("Dashes\n\na\n---\nb", {"vllm/sampler.py": "x\n"}, "starts like a diff"),
    ],
)
def test_a_commit_that_cannot_be_a_patch(checkout, message, changes, refusal):
    checkout.commit(message, changes)
    assert refusal in checkout.refuses("export")


def test_a_file_that_git_ignores_is_pointed_out(checkout):
    checkout.write("vllm/vllm/sub/_version.py", "")
    assert "git ignores it: vllm/vllm/sub/_version.py" in checkout.make("export")
