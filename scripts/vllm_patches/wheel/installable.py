"""`make installable`: the two files by which pip and uv install an overlay's folder.

Installers key their caches on what they install, so that must be the overlay.
"""

import glob
import json
import os
import tomllib

from ..host import files, paths
from ..host.errors import Failure, say
from ..series import overlay as overlays
from ..series import pin
from ..series.overlay import Overlay
from . import recipe

_HEADER = "# Written by `make installable`"
_PYPROJECT = """{header}, in {checkout}.
[build-system]
requires = []
build-backend = "build_vllm:backend"
backend-path = ["."]

# uv builds the wheel again when one of these has changed.
[tool.uv]
cache-keys = [
    {{ git = {{ commit = true }} }},
{keys}
]
"""
_BACKEND = """{header}. The checkout of the patches builds the wheel.
import importlib
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE / {checkout}

if not (CHECKOUT / "scripts" / "vllm_patches").is_dir():
    sys.exit(
        f"error: There is no checkout of the patches at {{CHECKOUT}}. Put it there, "
        "or run `make installable` in it again. For a git URL, it must be a submodule."
    )
sys.path.insert(0, str(CHECKOUT / "scripts"))
backend = importlib.import_module("vllm_patches.backend").ForOverlay(HERE, {defaults})
"""


def make_installable(overlay: Overlay | None, release: str, device: str) -> None:
    """Write the files. A given release or device becomes the folder's default."""
    if not overlay:
        raise Failure("Name the overlay: make installable OVERLAY=folder")
    if release:
        pin.load(release)
    if device:
        recipe.check_device(device)
    defaults = {k: v for k, v in {"release": release, "device": device}.items() if v}
    checkout = os.path.relpath(paths.ROOT, overlay.folder)
    keys = [f"    {{ file = {_quoted(each)} }}," for each in _inputs(checkout)]
    texts = {
        overlay.folder / "pyproject.toml": _PYPROJECT.format(
            header=_HEADER, checkout=checkout, keys="\n".join(keys)
        ),
        overlay.folder / "build_vllm.py": _BACKEND.format(
            header=_HEADER, checkout=_quoted(checkout), defaults=json.dumps(defaults)
        ),
    }
    for path in texts:
        if path.exists() and not files.read_typed(path).startswith(_HEADER):
            raise Failure(
                f"{paths.shown(path)} is your own, and stays as it is. Give the "
                "overlay a folder to itself."
            )
    for path, text in texts.items():
        files.write(path, text.encode())
        say(f"Wrote {paths.shown(path)}")


def _inputs(checkout: str) -> list[str]:
    """Patterns for the files that decide the wheel, from the overlay's folder."""
    pyproject = tomllib.loads((paths.ROOT / "pyproject.toml").read_text())
    ours = [
        key["file"] for key in pyproject["tool"]["uv"]["cache-keys"] if "file" in key
    ]
    theirs = [overlays.SETTINGS, "pyproject.toml", "build_vllm.py", "[0-9]*/**/*"]
    return theirs + [f"{glob.escape(checkout)}/{pattern}" for pattern in ours]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
