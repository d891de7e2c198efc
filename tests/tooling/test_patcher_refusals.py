"""What the patcher refuses, it names, and then it has changed nothing."""

import json
import random
import shutil

import pytest

from toy import NUMBERED
from vllm_patches.patcher import hunks, packages, versions
from vllm_patches.patcher.bundle import Need
from vllm_patches.wheel.patcher_needs import _lower_bound

AROUND_10 = "".join(NUMBERED.splitlines(keepends=True)[6:13])


@pytest.mark.parametrize(
    "version, message",
    [
        ("0.34.0+cu129", "vLLM is 0.34.0+cu129, and these patches are for 0.35.0"),
        ("0.35.0.1", "these patches are for 0.35.0"),
        ("0.35.1rc1.dev7", "run `apply --dev-build`"),
        ("0.35.0+patched.1.cpu", "has the patches built in"),
        ("0.35.0-by-hand", "no valid version"),
    ],
)
def test_another_version(install, version, message):
    assert message in install.unpack(version).refuses("apply")


def test_the_option_for_dev_builds_admits_no_other_release(install):
    assert "are for 0.35.0" in install.unpack("0.36.0").refuses("apply", "--dev-build")


@pytest.mark.parametrize("revision", [0, 9])
def test_a_copy_with_another_releases_patches(install, revision):
    install.unpack().run("apply")
    path = install.info / "patcher/state.json"
    stored = json.loads(path.read_text())
    stored["series"] |= {"version": "0.34.0+patched.1", "revision": [revision]}
    path.write_text(json.dumps(stored))
    for command in ("apply", "check"):
        assert "are for vLLM 0.34.0, and these are for 0.35" in install.refuses(command)


def test_copies_that_no_installer_owns(install):
    assert "has no vLLM" in install.refuses("apply")
    info = install.unpack().info
    shutil.copytree(info, other := install.site / "vllm-0.34.0.dist-info")
    assert f"{other.name} and {info.name}" in install.refuses("apply")
    other.rename(install.site / "vllm_ascend-1.dist-info")
    (info / "RECORD").unlink()
    assert "has no RECORD" in install.refuses("apply")

    source = install.home / "source"
    source.mkdir()
    (install.site / "vllm").rename(source / "vllm")
    (install.site / "editable.pth").write_text(str(source))
    assert "an editable install" in install.refuses("apply")


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ("line_13 = 13\n", "line_13 = 13 \n", "it differs around upstream's line 10"),
        ("line_40 = 40\n", AROUND_10, "the code around upstream's line 10 is there 2"),
        (NUMBERED, NUMBERED.replace(AROUND_10, "") + AROUND_10, "has moved above"),
        ("line_1 = 1\n", "if line_1\n", "it would be invalid Python"),
    ],
    ids=["context", "twice", "moved", "syntax"],
)
def test_a_vendors_edit_in_the_way(install, old, new, cause):
    install.unpack().replace("vllm/engine.py", old, new)
    line = install.refuses("apply").splitlines()[1]
    assert line.startswith("  vllm/engine.py: ") and cause in line
    assert line.endswith("(mask.patch, late.patch)")


def test_packages_are_named_first_and_then_every_file(install):
    overlaid = install.patchers.overlaid
    install.unpack().replace("vllm/windows.py", "a = 1", "a = 2")
    (install.site / "vllm/sampler.py").unlink()
    (install.site / "vllm/mask.py").write_text("THEIRS = 1\n")
    for name, version in {"aiohttp": "3.14.3", "idna": "3", "torch": "2.1"}.items():
        install.provide(name, version)
    named, files = install.refuses("apply", patcher=overlaid).split("These files")
    assert named.splitlines()[1:-1] == [
        "  fastapi[standard]>=1: not installed",
        "  aiohttp>=3.14.4: 3.14.3 is installed",
        "  yarl>=2: not installed",
        "  idna<3: 3 is installed",
    ]
    assert "pip install 'fastapi[standard]>=1' 'aiohttp>=3.14.4' 'yarl>=2'" in named
    assert "vllm/sampler.py: it is missing" in files
    assert "vllm/mask.py: the patches add it, and another file is there" in files
    assert "vllm/windows.py: the patches remove it, and it differs" in files


def test_an_empty_dist_info_hides_no_package(tmp_path, monkeypatch):
    (tmp_path / "pytest-1.dist-info").mkdir()
    (tmp_path / "gone-1.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert not packages.problems([Need("pytest>=2", "pytest>=2")])
    assert "gone: not installed" in packages.problems([Need("gone", "gone")])


def test_only_upstreams_lower_bound_is_required():
    lines = ["pytest==1.*", "pytest>=1,<2", "absent>=1; os_name == 'nt'"]
    needs = [Need(_lower_bound(line), line) for line in lines]
    assert not packages.problems(needs)
    assert len(packages.untested(needs)) == 2
    assert packages.problems([Need(_lower_bound("pytest~=999.1"), "pytest~=999.1")])


@pytest.mark.parametrize("name", ["engine.py", "mask.py", "METADATA", "RECORD"])
def test_a_later_edit_is_not_lost_unasked(install, name):
    before = install.unpack().snapshot()
    install.run("apply")
    (edited,) = install.site.glob(f"*/{name}")
    edited.write_text(edited.read_text() + "# mine\n")
    listed = f"patched:\n  {edited.relative_to(install.site)}\nUndo"
    assert listed in install.refuses("check")
    assert listed in install.refuses("revert")
    assert listed in install.refuses("apply", patcher=install.patchers.second)
    install.run("revert", "--force")
    assert install.snapshot() == before


def test_a_state_that_cannot_be_used(install):
    install.unpack().run("apply")
    folder = f"{install.info.name}/patcher"
    (install.site / folder / "originals.zip").write_bytes(b"PK")
    assert "missing or damaged" in install.refuses("revert", "--force")
    install.replace(f"{folder}/state.json", '"format": 1', '"format": 2')
    assert "A newer patcher" in install.refuses("apply")
    install.replace(f"{folder}/state.json", '"format": 2', '"form')
    assert "state.json is damaged" in install.refuses("check")


def test_a_damaged_patcher(install):
    damaged = install.home / "damaged.pyz"
    damaged.write_bytes(install.patchers.first.read_bytes().replace(b"IDS", b"IDs"))
    assert "is damaged" in install.unpack().refuses("apply", patcher=damaged)


@pytest.mark.parametrize("folder", [".", "vllm", "vllm-0.35.0.dist-info/licenses"])
def test_a_read_only_folder(install, folder):
    closed = install.unpack().site / folder
    closed.chmod(0o555)
    assert f"read-only:\n  {closed}\n" in install.refuses("apply")
    closed.chmod(0o755)


def test_a_folder_that_is_a_symlink(install):
    shared = (install.unpack().site / "vllm").rename(install.home / "shared")
    (install.site / "vllm").symlink_to(shared)
    assert "are symlinks" in install.refuses("apply")
    assert (shared / "engine.py").read_text() == NUMBERED


def test_hunks_reproduce_any_edit_of_a_repetitive_file():
    draw, pieces = random.Random(0), [b"a\n", b"a\n", b"\n", b"b\r\n", b"\xff", b"\r"]
    for _ in range(500):
        old, new = (b"".join(draw.choices(pieces, k=draw.randrange(30))) for _ in "ab")
        assert hunks.apply(hunks.between(old, new), old) == new


def test_lines_for_a_files_end_do_not_split_what_a_vendor_appended():
    body = b"def f():\n" + b"    a()\n    b()\n    c()\n"
    appended = hunks.between(body, body + b"def g():\n    d()\n")
    with pytest.raises(hunks.Mismatch):
        hunks.apply(appended, body + b"    vendor()\n")


def test_a_changed_requirement_replaces_the_vendors_and_no_extras():
    extra = b'Requires-Dist: a_b; extra == "x"'
    old = b"Version: 1\nRequires-Dist: A.B<2\n%b\nRequires-Dist: c\n" % extra
    new = b"Version: 2\n%b\nRequires-Dist: c\nRequires-Dist: a-b>=2\n" % extra
    assert versions.in_metadata(old, "2", {"a-b": ["a-b>=2"]}) == new
