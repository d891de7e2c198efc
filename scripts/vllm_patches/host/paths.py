"""Where things are in the checkout."""

import os
from pathlib import Path

DEFAULT_RELEASE = "0.35.0"

ROOT = Path(__file__).resolve().parents[3]
PATCHES = ROOT / "patches"
SHARED_FILES = PATCHES / "files"
TREE = ROOT / "vllm"
DIST = ROOT / "dist"
VENVS = ROOT / ".venvs"
TOOLS_LOCK = ROOT / "scripts" / "requirements-tools.txt"
DEV_LOCK = ROOT / "scripts" / "requirements-dev.txt"
BUILD_LOCK = PATCHES / "requirements-build.txt"
CACHE = (
    Path(os.environ.get("VLLM_PATCHES_CACHE") or ROOT / ".cache").expanduser().resolve()
)
LOGS = CACHE / "logs"


def typed(text: str) -> Path:
    """The absolute path that a user means. A relative one starts from the checkout."""
    return (ROOT / Path(text).expanduser()).resolve()


def shown(path: Path) -> str:
    """The path as a user in the checkout would type it."""
    return str(path.relative_to(ROOT) if path.is_relative_to(ROOT) else path)
