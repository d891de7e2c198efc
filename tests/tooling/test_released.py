"""What was released stays as it was: each revision's content, and format 1."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from toy import REPO

FORMAT_1 = "2b10492"
PIN, RECORD = "patches/0.35.0/release.toml", "patches/0.35.0/released.txt"


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        ("patches/files/vllm/mask.py", "[1]", "[2]"),
        ("patches/0.35.0/late.patch", "'patched'", "'again'"),
    ],
)
def test_a_released_series_needs_a_new_revision_to_change(checkout, path, old, new):
    checkout.make("release")
    assert checkout.problems("series_problems") == ""
    checkout.replace(path, old, new)
    assert "Set revision = 2" in checkout.problems("series_problems")
    assert "Set revision = 2" in checkout.refuses("release")

    checkout.replace(PIN, "revision = 1", "revision = 2")
    assert checkout.problems("series_problems") == ""
    checkout.make("release")
    checkout.replace(PIN, "revision = 2", "revision = 1")
    assert "Set revision = 3" in checkout.problems("series_problems")


def test_the_record_has_the_digest_that_verify_shows(checkout):
    checkout.make("release", "wheel")
    revision, digest = (checkout.root / RECORD).read_text().splitlines()[-1].split()
    assert revision == "1" and digest in checkout.make("verify", "WHEEL=dist/*")
    assert "recorded already" in checkout.make("release")
    checkout.replace(RECORD, "1 sha256:", "one ")
    assert "released.txt, line 2" in checkout.refuses("release")


@pytest.fixture(scope="module")
def checkouts(tmp_path_factory):
    """The first release, and its `patches/` folder with today's tooling."""
    archive = subprocess.run(
        ["git", "archive", FORMAT_1], cwd=REPO, capture_output=True
    )
    assert not archive.returncode, "This needs the history: `git fetch --unshallow`."
    then, now = (tmp_path_factory.mktemp(name) for name in ("then", "now"))
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(then, filter="data")
    shutil.copytree(then / "patches", now / "patches")
    shutil.copytree(REPO / "scripts", now / "scripts")
    return then, now


def python_files(checkout, version):
    cache = REPO / (os.environ.get("VLLM_PATCHES_CACHE") or ".cache")
    command = [sys._base_executable, "-I", "scripts/run.py", "wheel", "--arch=x86_64"]
    env = os.environ | {"VLLM_PATCHES_CACHE": str(cache)}
    subprocess.run(
        [*command, f"--release={version}"], cwd=checkout, env=env, check=True
    )
    (path,) = checkout.glob(f"dist/vllm-{version}+patched.1-*.whl")
    with zipfile.ZipFile(path) as wheel:
        names = [name for name in wheel.namelist() if name.endswith(".py")]
        files = {name: wheel.read(name) for name in names}
    path.unlink()  # Hundreds of megabytes, and pytest keeps its folders.
    return files


@pytest.mark.parametrize("version", ["0.3.3", "0.35.0"])
def test_format_1_builds_the_same_python_files(checkouts, version):
    then, now = (python_files(checkout, version) for checkout in checkouts)
    assert "vllm/logits_specs/chain.py" in then and then.keys() == now.keys()
    assert [name for name in then if then[name] != now[name]] == []


def test_a_pin_of_format_1_means_what_it_did(checkouts):
    script = (
        "from vllm_patches.series import pin\n"
        "for r in pin.load_all():\n"
        "    print(r.engine, r.server, *r.runners, len(r.upstream_tests))"
    )
    scripts = checkouts[1] / "scripts"
    shown = subprocess.check_output(
        [sys.executable, "-c", script], cwd=scripts, text=True
    )
    assert shown.splitlines() == [
        "v0 python -m vllm.entrypoints.openai.api_server cpu 2",
        "v1 vllm serve cpu gpu 25",
    ]
