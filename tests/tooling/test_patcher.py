"""The patcher's file, and what its commands make of an installed copy."""

import json
import os
import shutil
import subprocess
import zipfile

import pytest

from patchers import VERSION, Install, exactly
from team import diff
from toy import NUMBERED, edit, mail

SHOW = (
    "import importlib.metadata as m, vllm.mask, vllm.sampler; "
    "print(m.version('vllm'), vllm.__version__, vllm.sampler.MASK)"
)


def test_it_is_reproducible_and_gives_the_wheels_files(checkout, install):
    name = checkout.make("-s", "patcher", umask=0o077).strip()
    assert name == "dist/vllm-0.35.0+patched.1.pyz"
    assert (checkout.root / name).read_bytes() == install.patchers.first.read_bytes()
    checkout.make("wheel")
    install.unpack().run("apply")
    with zipfile.ZipFile(checkout.wheel) as wheel:
        wanted = {n: wheel.read(n) for n in wheel.namelist() if n.startswith("vllm/")}
    version = wanted["vllm/_version.py"].replace(b"patched.1", b"patched.1.inplace")
    assert wanted | {"vllm/_version.py": version} == {
        path: (install.site / path).read_bytes()
        for path in install.files()
        if path.startswith("vllm/")
    }


@pytest.mark.parametrize("how", ["pip", "hardlink", "symlink"])
def test_apply_revert_and_uninstall(install, how):
    tool = "pip" if how == "pip" else "uv"
    options = [] if how == "pip" else [f"--link-mode={how}"]
    wheel = install.patchers.wheel
    install.installer(tool, "install", "--no-deps", "--no-index", *options, wheel)
    engine = install.site / "vllm/engine.py"
    assert how == "pip" or engine.is_symlink() or engine.stat().st_nlink == 2
    before, cache = install.snapshot(), exactly(install.cache)

    assert f"is now {VERSION}." in install.run("apply")
    install.assert_true_record()
    assert any("mask.cpython" in path for path in install.files()) == (how == "pip")
    assert (install.site / "vllm/mask.py").stat().st_mode == engine.stat().st_mode
    assert "  mask.patch\n  late.patch\nAll 8 files are intact" in install.run("check")
    install.run("revert")
    assert install.snapshot() == before
    assert exactly(install.cache) == cache

    install.run("apply")
    assert install.evaluate(SHOW) == f"{VERSION} {VERSION} True"
    assert VERSION in install.installer(tool, "list")
    install.installer(tool, "uninstall", "vllm", *(["-y"] if how == "pip" else []))
    assert not list(install.site.iterdir())


def test_a_second_run_changes_nothing(install):
    def stamps():
        found = [path.stat() for path in [install.site, *install.site.rglob("*")]]
        return [(each.st_ino, each.st_ctime_ns) for each in found]

    before = install.unpack() and stamps()
    assert "No patcher has changed" in install.run("revert")
    assert "fits, and is not applied" in install.refuses("check")
    assert stamps() == before
    before = install.run("apply") and stamps()
    assert "patched already" in install.run("apply")
    assert stamps() == before


def test_bytecode_is_never_stale_or_left_behind(install):
    install.unpack().evaluate(
        "import compileall, py_compile as p, vllm; compileall.compile_dir("
        "vllm.__path__[0], force=True, optimize=[0, 1], "
        "invalidation_mode=p.PycInvalidationMode.UNCHECKED_HASH)"
    )
    before = install.snapshot()
    install.run("apply")
    assert install.evaluate(SHOW).endswith("True")
    assert not list(install.site.rglob("sampler.*.opt-1.pyc"))
    install.run("apply", patcher=install.patchers.second)
    install.evaluate("import vllm.extra.deep.new")
    install.run("revert")
    assert install.snapshot() == before


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can give files away.")
def test_root_leaves_the_files_to_their_owner(install):
    for path in install.unpack().site.rglob("*"):
        os.chown(path, 1234, 1234)
    subprocess.check_call([install.python, install.patchers.second, "apply"])
    assert {owner for _, owner, _ in install.snapshot().values()} == {1234}


@pytest.mark.parametrize(
    "theirs, options, ours",
    [
        ("0.35.0+rocm700", [], f"{VERSION}.rocm700"),
        ("0.35.0+cpu", [], f"{VERSION}.cpu"),
        ("0.35.0.post1+a1.nv26.10", [], "0.35.0.post1+patched.1.inplace.a1.nv26.10"),
        ("0.35.1.dev2+gabc", ["--dev-build"], "0.35.1.dev2+patched.1.inplace.gabc"),
    ],
)
def test_the_vendors_label_stays(install, theirs, options, ours):
    install.unpack(theirs).run("apply", *options)
    assert install.info.name == f"vllm-{ours}.dist-info"
    assert (install.info / "METADATA").read_text().endswith("\n\nVersion: prose\n")
    assert install.evaluate(SHOW) == f"{ours} {ours} True"


def test_a_build_under_another_name_is_patched_and_no_plugin(install):
    info = install.unpack().info
    install.replace(f"{info.name}/RECORD", "vllm-0.35.0.", "vllm_tpu-0.35.0.")
    info.rename(install.site / "vllm_tpu-0.35.0.dist-info")
    install.provide("vllm_plugin", "1")
    (install.site / "vllm_plugin-0.dist-info/RECORD").write_text("a/vllm/__init__.py,,")
    before = install.snapshot()
    install.run("apply")
    rows = install.read(f"vllm_tpu-{VERSION}.dist-info/RECORD").split()
    assert all((install.site / row.split(",")[0]).is_file() for row in rows)
    assert "are intact" in install.run("check")
    install.run("revert")
    assert install.snapshot() == before


def test_a_vendors_edit_elsewhere_is_kept(install):
    install.unpack().replace("vllm/engine.py", "line_2 = 2\n", "vendor = 1\n" * 50)
    install.replace("vllm/engine.py", "line_14 = 14\n", "")
    before, theirs = install.snapshot(), install.read("vllm/engine.py")
    install.run("apply")
    wanted = theirs.replace("= 10\n", "= 'patched'\n").replace(
        "= 30\n", "= 'patched'\n"
    )
    assert install.read("vllm/engine.py") == wanted
    install.run("revert")
    assert install.snapshot() == before


def test_the_cpu_patch_is_left_out_and_its_lines_are_no_conflict(checkout, install):
    def hunk(old, new):
        return edit("vllm/routes.py", f"@@ -1 +1,2 @@\n {old}\n+{new}\n")

    cpu = mail("CPU", hunk("ROUTES = []", "CPU = 1"))
    checkout.write("patches/0.35.0/cpu-build.patch", cpu)
    above = "@@ -1,2 +1,3 @@\n+FIRST = 1\n ROUTES = []\n CPU = 1\n"
    checkout.add_patch("first.patch", mail("First", edit("vllm/routes.py", above)))
    patcher = checkout.root / checkout.make("-s", "patcher").strip()
    install.unpack()
    for text in ("ROUTES = []\n", "ROUTES = []\nCPU = 1\n"):
        (install.site / "vllm/routes.py").write_text(text)
        install.run("apply", patcher=patcher)
        assert install.read("vllm/routes.py") == f"FIRST = 1\n{text}"
        install.run("revert")


def test_the_cpu_patch_stays_for_a_patch_that_needs_it(team, checkout, install):
    cpu = mail("CPU", diff("vllm/routes.py", "ROUTES = []", "ROUTES = [1]"))
    checkout.write("patches/0.35.0/cpu-build.patch", cpu)
    team.add_patch("more.patch", diff("vllm/routes.py", "ROUTES = [1]", "ROUTES = [2]"))
    patcher = checkout.root / team.make("-s", "patcher").strip()
    install.unpack().run("apply", patcher=patcher)
    assert install.read("vllm/routes.py") == "ROUTES = [2]\n"
    assert "  cpu-build.patch\n" in install.run("check", patcher=patcher)


def test_an_upgrade_gives_what_a_first_run_would(install):
    second = install.patchers.second
    original = install.unpack("0.35.0+cu129").snapshot()
    install.run("apply", patcher=second)
    fresh = install.snapshot()
    assert "is newer than this patcher's" in install.refuses("apply")
    install.run("revert")  # An older patcher can do that.
    assert install.snapshot() == original

    install.run("apply")
    assert "patcher has 0.35.0+patched.2" in install.refuses("check", patcher=second)
    assert "is now 0.35.0+patched.2.inplace.cu129" in install.run(
        "apply", patcher=second
    )
    assert install.snapshot() == fresh
    assert not (install.site / "vllm/mask.py").exists()
    install.assert_true_record()
    install.run("revert", patcher=second)
    assert install.snapshot() == original


def test_an_overlay(install):
    overlaid = install.unpack().patchers.overlaid
    versions = {"yarl": "2", "idna": "2", "aiohttp": "3.14.4", "fastapi": "1"}
    for name, version in versions.items():
        install.provide(name, version)
    before = install.snapshot()
    install.run("apply")
    assert "is now 0.35.0+patched.1.acme.2.h" in install.run("apply", patcher=overlaid)
    assert install.read("vllm/engine.py") == NUMBERED.replace("= 10\n", "= 'patched'\n")
    assert "import aiohttp" in install.read("vllm/acme.py")
    assert not (install.site / "vllm/windows.py").exists()
    assert (install.site / "vllm/api.py").stat().st_mode & 0o777 == 0o755
    requires = install.evaluate(
        "import importlib.metadata as m; print(m.requires('vllm'))"
    )
    assert requires.endswith("'idna<3', 'yarl>=2']") and "torch==2.14.0" in requires
    assert "leaves out late.patch" in (install.info / "patcher/NOTICE").read_text()
    install.assert_true_record()
    for other in (install.patchers.first, install.patchers.second):
        assert "has acme's overlay" in install.refuses("apply", patcher=other)
    install.run("revert")
    assert install.snapshot() == before


def test_format_1_of_the_state(install):
    """If this fails, raise `state.FORMAT`, and keep reading what images hold."""
    install.unpack().run("apply")
    stored = json.loads((install.info / "patcher/state.json").read_text())
    files, originals = stored.pop("files"), stored.pop("originals")
    assert stored == {
        "format": 1,
        "original_info": "vllm-0.35.0.dist-info",
        "series": {
            "version": "0.35.0+patched.1",
            "revision": [1],
            "overlay": "",
            "overlay_revision": 0,
            "patches": ["mask.patch", "late.patch"],
        },
    }
    assert files["vllm/mask.py"].startswith("sha256=")
    assert originals["vllm/engine.py"].keys() == {"mode", "mtime_ns", "link"}
    with zipfile.ZipFile(install.info / "patcher/originals.zip") as kept:
        assert kept.namelist() == list(originals)


def test_a_copy_that_has_moved_can_be_reverted(install):
    before = install.unpack().snapshot()
    install.run("apply")
    moved = Install(install.home.with_name("moved"), install.patchers)
    shutil.copytree(install.site, moved.site, dirs_exist_ok=True)
    moved.run("revert")
    assert moved.snapshot() == before
