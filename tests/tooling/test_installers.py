"""No cache of pip's or uv's drops, freezes or leaks an overlay or a setting."""

import shutil
import subprocess
import sys

import pytest
from uv import find_uv_bin

from team import diff

IDS = diff("vllm/mask.py", "IDS = [1]", "IDS = [2]")


class Installer:
    """Real pip or uv, with an environment and a cache of its own."""

    def __init__(self, name, checkout):
        home = checkout.root.parent
        self.name, self.venv = name, home / "venv"
        venv = [sys.executable, "-m", "venv", "--without-pip", self.venv]
        subprocess.check_call(venv)
        self.env = {k: v for k, v in checkout.env.items() if k != "UV"} | {
            "VLLM_PATCHES_CACHE": str(checkout.root / ".cache"),
            "PIP_CACHE_DIR": str(home / "pip cache"),
            "UV_CACHE_DIR": str(home / "uv cache"),
            "UV_DEFAULT_INDEX": checkout.env["PIP_INDEX_URL"],
            "GIT_ALLOW_PROTOCOL": "file",
        }

    def run(self, source, *options):
        python = ["--python", self.venv / "bin/python"]
        command = {
            "pip": [sys.executable, "-m", "pip", *python, "install", "-U"],
            "uv": [find_uv_bin(), "pip", "install", "--no-config", *python],
        }[self.name]
        # Unlike a folder on the command line, uv does not always build one in a file.
        wanted = self.venv / "requirements.txt"
        wanted.write_text(f"vllm @ {source}\n")
        command += ["--no-deps", *options]
        command += ["-r", wanted] if self.name == "uv" else [f"vllm @ {source}"]
        return subprocess.run(
            command, cwd=self.venv, env=self.env, capture_output=True, text=True
        )

    def install(self, source, *options, afresh=False):
        """The installed `vllm/mask.py`. `afresh` keeps only the cache."""
        for installed in self.venv.glob("lib/*/site-packages/vllm*") if afresh else []:
            shutil.rmtree(installed)
        done = self.run(source, *options)
        assert done.returncode == 0, done.stdout + done.stderr
        return self.read("mask.py")

    def read(self, name):
        return "".join(f.read_text() for f in self.venv.glob(f"lib/*/*/vllm/{name}"))


@pytest.fixture(params=["pip", "uv"])
def installer(request, checkout):
    return Installer(request.param, checkout)


def commit(checkout, folder):
    """The URL of a new commit with all of the folder's files."""
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        checkout.git(*step, cwd=folder)
    head = checkout.git("rev-parse", "HEAD", cwd=folder).strip()
    return f"git+{folder.as_uri()}@{head}"


def test_a_folder_follows_the_overlay_and_our_updates(installer, team, checkout):
    team.add_patch("ids.patch", IDS)
    team.make("installable")
    folder = team.folder.as_uri()
    assert installer.install(folder) == "IDS = [2]\n"
    team.write("0.35.0/ids.patch", IDS.replace("[2]", "[3]"))
    assert installer.install(folder) == "IDS = [3]\n"
    checkout.replace("patches/0.35.0/late.patch", "'patched'", "'pulled'")
    installer.install(folder)
    assert "'pulled'" in installer.read("engine.py")
    assert "Omit the setting" in installer.run(folder, "-Coverlay=..").stderr


def test_our_checkout_after_a_pull(installer, checkout):
    assert installer.install(checkout.root.as_uri()) == "IDS = [1]\n"
    checkout.write("patches/files/vllm/mask.py", "IDS = [2]\n")
    assert installer.install(checkout.root.as_uri()) == "IDS = [2]\n"


def test_settings_beside_the_url_of_a_commit(installer, team, checkout):
    team.add_patch("ids.patch", IDS)
    url, overlay = commit(checkout, checkout.root), f"-Coverlay={team.folder}"
    assert installer.install(url) == "IDS = [1]\n"
    if installer.name == "uv":
        assert "make installable" in installer.run(url, overlay).stderr
    else:
        assert installer.install(url, overlay, afresh=True) == "IDS = [2]\n"
        assert installer.install(url, afresh=True) == "IDS = [1]\n"
    assert "Unknown release '9'" in installer.run(url, "-Crelease=9").stderr


def test_a_repository_with_our_checkout_as_its_submodule(installer, team, checkout):
    commit(checkout, checkout.root)
    checkout.git("init", "-q", cwd=team.folder)
    add = ["-c", "protocol.file.allow=always", "submodule", "add", "-q"]
    checkout.git(*add, checkout.root.as_uri(), "ours", cwd=team.folder)
    checkout.env["VLLM_PATCHES_CACHE"] = str(checkout.root / ".cache")
    checkout.root = team.folder / "ours"
    assert ".acme.2." in checkout.make("installable", "wheel", "OVERLAY=..")
    team.add_patch("ids.patch", IDS)
    assert "up to date" in checkout.make("tree", "export", "OVERLAY=..")
    assert installer.install(commit(checkout, team.folder)) == "IDS = [2]\n"


def test_pip_takes_no_settings_for_an_archive(checkout):
    commit(checkout, checkout.root)
    archive = checkout.root.parent / "vllm-1.tar.gz"
    checkout.git("archive", "--prefix=vllm/", "-o", archive, "HEAD", cwd=checkout.root)
    done = Installer("pip", checkout).run(archive.as_uri(), "-Cdevice=cuda")
    assert done.returncode and "Install the unpacked folder" in done.stderr


def test_what_make_installable_writes(team, checkout):
    assert "Name the overlay" in checkout.refuses("installable")
    assert "Unknown release" in team.refuses("installable", "RELEASE=9")
    team.make("installable", "DEVICE=cpu")
    pip = Installer("pip", checkout)
    pip.env["CXX"] = "no-such-g++"
    assert "The CPU wheel needs a C++ compiler" in pip.run(team.folder.as_uri()).stderr
    moved = shutil.copytree(team.folder, team.folder.parent / "deeper/acme")
    assert "There is no checkout of the patches" in pip.run(moved.as_uri()).stderr
    team.write("pyproject.toml", "[project]\n")
    assert "pyproject.toml is your own" in team.refuses("installable")


def test_uv_notices_a_deleted_file_with_its_commit(team, checkout):
    uv = Installer("uv", checkout)
    team.write("0.35.0/files/vllm/acme.py", "A = 1\n")
    team.make("installable")
    commit(checkout, team.folder)
    uv.install(team.folder.as_uri())
    assert uv.read("acme.py") == "A = 1\n"
    (team.folder / "0.35.0/files/vllm/acme.py").unlink()
    commit(checkout, team.folder)
    uv.install(team.folder.as_uri())
    assert uv.read("acme.py") == ""
