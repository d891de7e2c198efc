"""A release's own `files/` folder, beside the shared one."""

import hashlib
import json
import shutil

import pytest

from toy import MASK, NUMBERED, OFFICIAL, SOURCE, make_sdist

SHARED, OWN = "patches/files/vllm/mask.py", "patches/0.35.0/files/vllm/mask.py"
OF_V1 = "patches/files-v1/vllm/mask.py"


def text(checkout, path):
    return (checkout.root / path).read_text()


def publish(index, version, **changes):
    source = SOURCE | {f"vllm/{name}.py": code for name, code in changes.items()}
    index.files[f"vllm-{version}.tar.gz"] = make_sdist(version, source)
    index.files[OFFICIAL.replace("0.35.0", version)] = b"a wheel"


def bump_with_an_edit(checkout, index):
    """A bump stops at a conflict, and its resolution changes the added file."""
    publish(index, "0.36.0", engine=NUMBERED.replace("= 10\n", "= 0\n"))
    checkout.fails("bump", "TO=0.36.0")
    checkout.write("vllm/vllm/engine.py", NUMBERED)
    checkout.write("vllm/vllm/mask.py", "IDS = [36]\n")
    checkout.git("add", "--all")
    checkout.git("rebase", "--continue")


def test_it_is_looked_up_first(checkout):
    checkout.write(OWN, "IDS = [2]\n")
    assert checkout.read_wheel("vllm/mask.py") == "IDS = [2]\n"
    bill = checkout.read_wheel("dist-info/sboms/vllm-patches.cdx.json")
    (added,) = (
        c for p in json.loads(bill)["components"] for c in p.get("components", [])
    )
    assert added["hashes"][0]["content"] == hashlib.sha256(b"IDS = [2]\n").hexdigest()
    assert checkout.problems("series_problems").startswith(f"{SHARED}: no patch adds")

    checkout.make("verify", "WHEEL=dist/*")
    checkout.move(OWN, "patches/0.35.0/files/vllm/orphan.py")
    assert "is of another series" in checkout.fails("verify", "WHEEL=dist/*")
    assert "files/vllm/orphan.py: no patch adds" in checkout.problems("series_problems")


def test_export_writes_each_file_where_it_belongs(checkout):
    checkout.write(OWN, "IDS = [2]\n")
    checkout.write("patches/files/vllm/common/__init__.py", "")
    checkout.make("tree")
    new = {"vllm/adapter.py": "a = 1\n", "vllm/common/more/rule.py": "r = 1\n"}
    checkout.amend(MASK, {"vllm/mask.py": "IDS = [3]\n"} | new)
    checkout.make("export")
    assert (text(checkout, OWN), text(checkout, SHARED)) == (
        "IDS = [3]\n",
        "IDS = [1]\n",
    )
    assert text(checkout, "patches/0.35.0/files/vllm/adapter.py") == "a = 1\n"
    assert text(checkout, "patches/files/vllm/common/more/rule.py") == "r = 1\n"

    checkout.git("rebase", "-q", "--onto", "HEAD~2", "HEAD~1")
    checkout.make("export")
    assert not checkout.snapshot("patches/0.35.0/files")
    assert text(checkout, SHARED) == "IDS = [1]\n"


def test_a_new_file_goes_with_the_nearest_package(checkout):
    for package in (
        "files/vllm/vocab",
        "files-v1/vllm/vocab/v1/worker",
        "0.35.0/files/vllm/vocab/special",
    ):
        checkout.write(f"patches/{package}/__init__.py", "")
    new = {
        "vllm/vocab/rows.py": "files",
        "vllm/vocab/v1/worker/mask.py": "files-v1",
        "vllm/vocab/v1/core.py": "files-v1",
        "vllm/vocab/special/case.py": "0.35.0/files",
    }
    checkout.make("tree")
    checkout.amend(MASK, {path: f"# {path}\n" for path in new})
    checkout.make("export")
    for path, folder in new.items():
        assert text(checkout, f"patches/{folder}/{path}") == f"# {path}\n"


def test_an_edit_on_both_sides(checkout):
    checkout.move(SHARED, OWN)
    checkout.make("tree")
    checkout.write(OWN, "IDS = [3]\n")
    checkout.amend(MASK, {"vllm/mask.py": "IDS = [4]\n"})
    assert OWN in checkout.refuses("export")


@pytest.mark.parametrize("conflict", [False, True])
def test_a_new_release_gets_its_own_copy(checkout, index, conflict):
    checkout.move(SHARED, OWN)
    checkout.make("release")
    old = checkout.snapshot("patches")
    if conflict:
        bump_with_an_edit(checkout, index)
        checkout.make("export")
    else:
        publish(index, "0.36.0")
        checkout.make("bump", "TO=0.36.0")
    assert old.items() <= checkout.snapshot("patches").items()
    copy = text(checkout, OWN.replace("0.35.0", "0.36.0"))
    assert copy == ("IDS = [36]\n" if conflict else "IDS = [1]\n")
    assert not (checkout.root / "patches/0.36.0/released.txt").exists()
    assert 'server = "vllm serve"' in text(checkout, "patches/0.36.0/release.toml")
    assert checkout.problems("series_problems") == ""


def test_the_releases_of_an_engine_share_a_folder(checkout, index):
    checkout.write(OF_V1, "IDS = [2]\n")
    checkout.write(OF_V1.replace("v1", "v0"), "IDS = [0]\n")
    assert checkout.read_wheel("vllm/mask.py") == "IDS = [2]\n"
    (checkout.root / SHARED).unlink()
    checkout.write("patches/0.35.0/for-upstream/late/tests/test_late.py", "")
    publish(index, "0.34.0")
    checkout.make("bump", "TO=0.34.0")
    for folder in ("files", "for-upstream"):  # Nor does an older release go upstream.
        assert not (checkout.root / "patches/0.34.0" / folder).exists()
    assert checkout.problems("series_problems") == ""

    checkout.write("patches/files-v1/vllm/v1/jumps/__init__.py", "")
    checkout.amend(MASK, {"vllm/mask.py": "IDS = [3]\n", "vllm/v1/jumps/new.py": ""})
    assert f"{OF_V1}, shared with 0.35.0" in checkout.make("export")
    assert (checkout.root / "patches/files-v1/vllm/v1/jumps/new.py").exists()
    assert "__init__.py: no patch adds" in checkout.problems("series_problems")

    variant = OWN.replace("0.35.0", "0.34.0")
    checkout.amend(MASK, {"vllm/mask.py": "IDS = [4]\n"})
    checkout.write(variant, text(checkout, OF_V1))
    checkout.make("export")
    assert text(checkout, variant) == "IDS = [4]\n"
    assert text(checkout, OF_V1) == "IDS = [3]\n"


def test_a_variant_is_made_after_the_edit(checkout):
    checkout.make("tree")
    checkout.amend(MASK, {"vllm/mask.py": "IDS = [4]\n"})
    checkout.write(OWN, text(checkout, SHARED))
    checkout.make("export")
    assert text(checkout, OWN) == "IDS = [4]\n"
    assert text(checkout, SHARED) == "IDS = [1]\n"


@pytest.mark.parametrize("variant", [False, True])
def test_a_bump_edits_a_shared_file(checkout, index, variant):
    bump_with_an_edit(checkout, index)
    edited = OWN.replace("0.35.0", "0.36.0") if variant else SHARED
    checkout.write(edited, text(checkout, SHARED))
    report = checkout.make("export")
    assert text(checkout, edited) == "IDS = [36]\n"
    assert ("mask.py, shared with 0.35.0" in report) == (not variant)
    assert (text(checkout, SHARED) == "IDS = [1]\n") == variant
    assert checkout.problems("series_problems") == ""


def test_releases_sort_as_versions(checkout):
    for version in ("0.3.3", "0.34.0", "0.4.0", "0.100.0"):
        shutil.copytree(checkout.release, checkout.release.with_name(version))
    listed = "0.3.3, 0.4.0, 0.34.0, 0.35.0, 0.100.0."
    assert listed in checkout.refuses("wheel", "RELEASE=9")
