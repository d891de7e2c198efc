"""Finds the real quilt, against which the tests check the series."""

import shutil
import subprocess

from ..host import files, paths
from ..host.errors import Failure, say


def settings() -> dict[str, str]:
    """Variables that name a working quilt. Unpacks Debian's if none is installed."""
    if installed := shutil.which("quilt"):
        return {"QUILT": installed}
    home = paths.CACHE / "quilt"
    with files.exclusive("quilt"):
        if not home.exists():
            say("Unpacking quilt")
            _unpack()
    return {"QUILT": str(home / "bin/quilt"), "QUILT_DIR": str(home / "share/quilt")}


def _unpack() -> None:
    """With package lists of its own, apt needs no root and changes nothing."""
    with files.fresh_folder(paths.CACHE / "quilt-download") as work:
        (work / "partial").mkdir()
        apt = ["apt-get", "-qq", f"-oDir::State::Lists={work}", f"-oDir::Cache={work}"]
        try:
            for step in (["update"], ["download", "quilt"]):
                subprocess.run([*apt, *step], cwd=work, check=True, capture_output=True)
            subprocess.run(
                ["dpkg", "-x", *work.glob("*.deb"), work / "root"], check=True
            )
        except (OSError, subprocess.CalledProcessError):
            raise Failure("The tests need quilt. Install it and try again.") from None
        (work / "root" / "usr").rename(paths.CACHE / "quilt")
