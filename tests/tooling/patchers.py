"""Patchers of the toy series, and toy installs for them to work on."""

import ctypes
import os
import stat
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

from uv import find_uv_bin

from team import Team
from toy import FILES, OFFICIAL, Checkout, Index, edit, line_hunk, mail, record_line

VERSION = "0.35.0+patched.1.inplace"


class Patchers:
    """Revision 1, an overlay on it, and revision 2, which swaps a patch."""

    def __init__(self, home):
        with Index() as index:
            checkout = Checkout(home / "checkout", index)

            def built(*args):
                return checkout.root / checkout.make("-s", "patcher", *args).strip()

            self.first = built()
            self.overlaid = built(_overlay(checkout).variable)
            checkout.replace("patches/0.35.0/series", "mask.patch\n", "")
            checkout.write("patches/files/vllm/extra/deep/new.py", "NEW = 1\n")
            diff = edit("vllm/engine.py", line_hunk(20))
            checkout.add_patch(
                "new.patch", mail("New", diff, ["vllm/extra/deep/new.py"])
            )
            checkout.make("release")
            self.second = built()
        self.wheel = home / OFFICIAL
        self.wheel.write_bytes(FILES[OFFICIAL])


def _overlay(checkout):
    team = Team(checkout)
    team.set('without = ["late"]\nrequires = ["yarl>=2", "idna<3"]')
    code = "import aiohttp\nimport fastapi\nimport torch\n"
    team.write("0.35.0/files/vllm/acme.py", code)
    gone = "--- a/vllm/windows.py\n+++ /dev/null\n@@ -1,2 +0,0 @@\n-a = 1\r\n-b = 2\r\n"
    team.add_patch("gone.patch", gone)
    mode = "diff --git a/vllm/api.py b/vllm/api.py\nold mode 100644\nnew mode 100755\n"
    team.add_patch("mode.patch", mode)
    return team


def _obey_modes():
    """Makes root, after its next exec, as subject to a folder's mode as any user."""
    drop_capability, dac_override = 24, 1
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).prctl(drop_capability, dac_override, 0, 0, 0) == 0


class Install:
    """An environment that has only the standard library, and a toy vLLM."""

    def __init__(self, home, patchers):
        self.home, self.patchers = home, patchers
        venv.create(home, symlinks=True)
        self.python = home / "bin/python"
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
        self.cache = home.parent / "uv cache"

    @property
    def info(self):
        (found,) = self.site.glob("vllm-*.dist-info")
        return found

    def unpack(self, version="0.35.0"):
        """Installs the official wheel without an installer, as a vendor's version."""
        with zipfile.ZipFile(self.patchers.wheel) as wheel:
            wheel.extractall(self.site)
        info = self.info.rename(self.site / f"vllm-{version}.dist-info")
        for path in (info / "METADATA", self.site / "vllm/_version.py"):
            path.write_text(path.read_text().replace("0.35.0", version, 1))
        lines = [record_line(p, (self.site / p).read_bytes()) for p in self.files()]
        lines = [line for line in lines if "/RECORD," not in line]
        (info / "RECORD").write_text("\n".join([*lines, f"{info.name}/RECORD,,\n"]))
        return self

    def installer(self, name, *args):
        python = ["--python", self.python]
        uv = [find_uv_bin(), "--no-config", "--cache-dir", self.cache, "pip"]
        pip = [sys.executable, "-m", "pip", "--isolated", *python]
        command = [*pip, *args] if name == "pip" else [*uv, *args, *python]
        return subprocess.check_output(command, text=True)

    def provide(self, name, version):
        for old in self.site.glob(f"{name}-*/METADATA"):
            old.unlink()
        (self.site / f"{name}-0.dist-info").mkdir(exist_ok=True)
        about = f"Name: {name}\nVersion: {version}\n"
        (self.site / f"{name}-0.dist-info/METADATA").write_text(about)

    def start(self, *args, patcher=None):
        return subprocess.Popen(
            [self.python, "-I", patcher or self.patchers.first, *args],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            umask=0o077,
            preexec_fn=_obey_modes,
        )

    def run(self, *args, patcher=None):
        child = self.start(*args, patcher=patcher)
        output = child.communicate()[0]
        assert child.returncode == 0, output
        return output

    def refuses(self, *args, patcher=None):
        """The output of a command that must fail, and change nothing."""
        before = self.snapshot()
        child = self.start(*args, patcher=patcher)
        output = child.communicate()[0]
        assert child.returncode == 1 and "Traceback" not in output, output
        assert self.snapshot() == before
        return output

    def evaluate(self, code):
        """What the code prints. Python writes its bytecode meanwhile."""
        return subprocess.check_output([self.python, "-Ic", code], text=True).strip()

    def read(self, path):
        return (self.site / path).read_text()

    def replace(self, path, old, new):
        assert old in self.read(path)
        (self.site / path).write_text(self.read(path).replace(old, new))

    def files(self):
        found = (path for path in self.site.rglob("*") if not path.is_dir())
        return sorted(str(path.relative_to(self.site)) for path in found)

    def snapshot(self):
        return exactly(self.site)

    def assert_true_record(self):
        rows = [line.split(",") for line in (self.info / "RECORD").read_text().split()]
        assert sorted(row[0] for row in rows) == [
            path for path in self.files() if path.startswith("vllm")
        ]
        for path, *rest in rows:
            if any(rest) or not path.endswith((".pyc", "/RECORD")):
                data = (self.site / path).read_bytes()
                assert ",".join([path, *rest]) == record_line(path, data)


def exactly(folder):
    """Each path's kind, mode, owner, and bytes or target."""
    found = {}
    for path in folder.rglob("*"):
        status = path.lstat()
        content = path.read_bytes() if stat.S_ISREG(status.st_mode) else None
        content = path.readlink() if path.is_symlink() else content
        found[str(path.relative_to(folder))] = status.st_mode, status.st_uid, content
    return found
