"""The build backend behind `pip install`: it runs `make wheel`'s own command.

It serves this checkout, and each overlay that `make installable` has prepared.
"""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from .host import git, paths

Settings = dict[str, str | list[str]] | None

_SETTINGS = ("release", "device", "arch", "overlay")
_PIPS_FOLDER = re.compile(r"pip-[a-z-]+-\w{8}")


def build_wheel(
    wheel_directory: str,
    config_settings: Settings = None,
    metadata_directory: str | None = None,
) -> str:
    """The name of the wheel that it built into `wheel_directory`, as PEP 517 asks."""
    given = _read(config_settings)
    if given.get("overlay") and "UV" in os.environ:  # uv names itself there.
        sys.exit(
            "error: uv would keep this wheel in its cache after the overlay has "
            "changed. Run `make installable` with your OVERLAY once, and install the "
            "overlay's folder, without the setting overlay=."
        )
    return _build(paths.ROOT, wheel_directory, given)


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    """Always exits. Front ends show a traceback for PEP 517's exception for this."""
    sys.exit(
        "error: This project has no sdist, as the repository is the source. "
        "Run `python -m build --wheel`, or `make wheel`."
    )


@dataclass(frozen=True)
class ForOverlay:
    """The backend of an overlay's folder. Teams' stored files call it."""

    folder: Path
    defaults: dict[str, str]

    def build_wheel(
        self,
        wheel_directory: str,
        config_settings: Settings = None,
        metadata_directory: str | None = None,
    ) -> str:
        if "overlay" in (given := _read(config_settings)):
            sys.exit("error: This folder is an overlay. Omit the setting overlay=.")
        options = self.defaults | given | {"overlay": str(self.folder)}
        return _build(self.folder, wheel_directory, options)

    build_sdist = staticmethod(build_sdist)


def _read(settings: Settings) -> dict[str, str]:
    given = {}
    for key, value in (settings or {}).items():
        if key.lower() not in _SETTINGS or not isinstance(value, str):
            sys.exit(
                f"error: Bad config setting {key}={value}. "
                f"Give each of {', '.join(_SETTINGS)} at most once."
            )
        given[key.lower()] = value
    return given


def _build(source: Path, out: str, options: dict[str, str]) -> str:
    """The wheel's name. `source` is the folder that the installer was given."""
    if (copy := _pips_copy(source)) and not _keep_from_cache(copy) and options:
        sys.exit(
            "error: pip may cache the wheel of an archive, and then reuse it whatever "
            "the settings and the overlay are. Install the unpacked folder, or a git "
            "URL."
        )
    run = [sys.executable, "-I", str(paths.ROOT / "scripts" / "run.py"), "wheel"]
    flags = [f"--{key}={value}" for key, value in options.items()]
    done = subprocess.run(
        [*run, "--out", out, *flags], stdout=subprocess.PIPE, text=True
    )
    if done.returncode:
        sys.exit(done.returncode)
    return Path(done.stdout.strip()).name


def _pips_copy(source: Path) -> list[Path]:
    """`source` and the folders above it, if it is a temporary copy that pip made."""
    if not (tracker := os.environ.get("PIP_BUILD_TRACKER")):
        return []
    temporary = Path(tracker).resolve().parent
    folders = [f for f in (source, *source.parents) if temporary in f.parents]
    is_pips = folders and _PIPS_FOLDER.fullmatch(folders[-1].name)
    return folders if is_pips else []


def _keep_from_cache(copy: list[Path]) -> bool:
    """Whether the copy is a git clone, whose wheel pip now will not cache.

    pip caches the wheel of a commit by its URL alone. It would then answer other
    settings with that wheel, and never call this backend. It does not cache the
    wheel of a tag, so the commit's hash becomes one in this temporary clone.
    """
    clones = [folder for folder in copy if (folder / ".git").is_dir()]
    for clone in clones:
        commit = git.text(clone, "rev-parse", "HEAD")
        git.output(clone, "update-ref", f"refs/tags/{commit}", "HEAD")
    return bool(clones)
