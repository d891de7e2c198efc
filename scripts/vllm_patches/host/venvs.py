"""Virtual environments that hold exactly a lock file, and at most one wheel."""

import json
import shutil
import sys
from pathlib import Path

from . import files, paths, uv
from .errors import Failure, say

_MARKER = "vllm-patches.json"


def ensure(
    home: Path, lock: Path, wheel: Path | None = None, version: str | None = None
) -> Path:
    """Bring the environment up to date, and return its Python.

    Without `wheel`, one that is installed stays. `version` asks for that Python
    instead of the one that runs the tools.
    """
    python, marker = home / "bin" / "python", home / _MARKER
    wanted = {
        "place": files.digest(str(home), sys.version),
        "lock": files.sha256(lock),
    }
    if wheel:
        wanted["wheel"] = files.sha256(wheel)
    with files.exclusive(f"env-{home.name}"):
        if not marker.exists() and home.exists() and any(home.iterdir()):
            raise Failure(
                f"{paths.shown(home)} exists and was not made by `make env`. "
                "Choose another VENV=, or remove it."
            )
        state = json.loads(marker.read_text()) if marker.exists() else {}
        if wanted.items() <= state.items() and python.exists():
            return python

        # The marker lists only finished steps, so an interrupted one is redone.
        if state.get("place") != wanted["place"] or not python.exists():
            files.write(marker, b"{}")
            state = {}
            create = ["--allow-existing", "--python", _interpreter(version), str(home)]
            uv.run("Creating an environment", "venv", *create)
        options = ["--python", str(python)]
        if state.get("lock") != wanted["lock"]:
            say(f"Installing {paths.shown(lock)} into {paths.shown(home)}")
            files.write(marker, b"{}")
            sync = ["pip", "sync", "--require-hashes", str(lock), *options]
            uv.run("Installing the locked packages", *sync)
        if wheel:
            files.write(marker, json.dumps(wanted | {"wheel": None}).encode())
            install = ["--no-deps", "--no-cache", "--reinstall", str(wheel), *options]
            uv.run("Installing the wheel", "pip", "install", *install)
        files.write(marker, json.dumps(wanted).encode())
    return python


def ensure_folder(folder: Path, wheel: Path, python: Path) -> Path:
    """Make `folder` hold just that wheel, installed for `python`, and return it."""
    marker, wanted = folder / _MARKER, files.digest(files.sha256(wheel), str(python))
    with files.exclusive(f"folder-{folder.name}"):
        if not marker.exists() or marker.read_text() != wanted:
            shutil.rmtree(folder, ignore_errors=True)
            options = ["--no-deps", "--no-cache", "--python", str(python)]
            uv.run(
                "Installing the wheel",
                "pip",
                "install",
                *options,
                "--target",
                folder,
                wheel,
            )
            files.write(marker, wanted.encode())
    return folder


def _interpreter(version: str | None) -> str:
    if version is None or sys.version.startswith(f"{version}."):
        return sys.executable
    if found := shutil.which(f"python{version}"):
        return found
    raise Failure(
        f"This release's wheels need Python {version}. Put python{version} on the "
        "PATH, or choose another RELEASE=."
    )


def dev() -> Path:
    """The Python that has pytest, ruff and mypy."""
    return ensure(paths.CACHE / "envs" / "dev", paths.DEV_LOCK)
