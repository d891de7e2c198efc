"""The build backend behind `pip install .`: it runs `make wheel`'s own command."""

import subprocess
import sys
from pathlib import Path

from .host import paths

_SETTINGS = ("release", "device", "arch", "overlay")


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, str | list[str]] | None = None,
    metadata_directory: str | None = None,
) -> str:
    """The name of the wheel that it built into `wheel_directory`, as PEP 517 asks."""
    options = []
    for key, value in (config_settings or {}).items():
        if key.lower() not in _SETTINGS or not isinstance(value, str):
            sys.exit(
                f"error: Bad config setting {key}={value}. "
                f"Give each of {', '.join(_SETTINGS)} at most once."
            )
        options.append(f"--{key.lower()}={value}")
    run = [sys.executable, "-I", str(paths.ROOT / "scripts" / "run.py")]
    done = subprocess.run(
        [*run, "wheel", "--out", wheel_directory, *options],
        stdout=subprocess.PIPE,
        text=True,
    )
    if done.returncode:
        sys.exit(done.returncode)
    return Path(done.stdout.strip()).name


def build_sdist(
    sdist_directory: str, config_settings: dict[str, str | list[str]] | None = None
) -> str:
    """Always exits. Front ends show a traceback for PEP 517's exception for this."""
    sys.exit(
        "error: This project has no sdist, as the repository is the source. "
        "Run `python -m build --wheel`, or `make wheel`."
    )
