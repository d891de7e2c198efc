"""What was released stays as it was: its record, and the stored formats."""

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
FORMAT_2 = "b92df64"
RECORD = "patches/0.35.0/released.txt"


def test_the_record_has_the_digest_that_verify_shows(checkout):
    checkout.replace("patches/files/vllm/mask.py", "[1]", "[2]")
    checkout.make("release", "wheel")
    revision, digest = (checkout.root / RECORD).read_text().splitlines()[-1].split()
    assert revision == "2" and digest in checkout.make("verify", "WHEEL=dist/*")
    assert "recorded already" in checkout.make("release")
    checkout.replace(RECORD, "2 sha256:", "two ")
    for target in ("release", "wheel"):
        assert "released.txt, line 2" in checkout.refuses(target)


def with_todays_tooling(commit, folders):
    """A checkout of that commit, and its `patches/` folder with today's tooling."""
    archive = subprocess.run(["git", "archive", commit], cwd=REPO, capture_output=True)
    assert not archive.returncode, "This needs the history: `git fetch --unshallow`."
    then, now = (folders.mktemp(name) for name in ("then", "now"))
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(then, filter="data")
    shutil.copytree(then / "patches", now / "patches")
    shutil.copytree(REPO / "scripts", now / "scripts")
    return then, now


@pytest.fixture(scope="module")
def checkouts(tmp_path_factory):
    return with_todays_tooling(FORMAT_1, tmp_path_factory)


def python_files(checkout, version):
    cache = REPO / (os.environ.get("VLLM_PATCHES_CACHE") or ".cache")
    command = [sys._base_executable, "-I", "scripts/run.py", "wheel", "--arch=x86_64"]
    env = os.environ | {"VLLM_PATCHES_CACHE": str(cache)}
    subprocess.run(
        [*command, f"--release={version}"], cwd=checkout, env=env, check=True
    )
    (path,) = checkout.glob(f"dist/vllm-{version}+patched.*.whl")
    with zipfile.ZipFile(path) as wheel:
        names = [name for name in wheel.namelist() if name.endswith(".py")]
        files = {name: wheel.read(name) for name in names}
    path.unlink()  # Hundreds of megabytes, and pytest keeps its folders.
    return files


@pytest.mark.parametrize("version", ["0.3.3", "0.35.0"])
def test_format_1_builds_the_same_python_files(checkouts, version):
    then, now = (python_files(checkout, version) for checkout in checkouts)
    assert "vllm/logits_specs/chain.py" in then and then.keys() == now.keys()
    differing = [name for name in then if then[name] != now[name]]
    assert differing == [
        "vllm/__init__.py" if version == "0.3.3" else "vllm/_version.py"
    ]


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


def test_pins_that_state_a_revision_are_on_the_way_to_it(tmp_path_factory):
    _, now = with_todays_tooling(FORMAT_2, tmp_path_factory)
    script = (
        "from vllm_patches.series import pin, released\n"
        "print(*map(released.next_revision, pin.load_all()))"
    )
    command = [sys.executable, "-c", script]
    assert subprocess.check_output(command, cwd=now / "scripts") == b"3 1 3\n"
