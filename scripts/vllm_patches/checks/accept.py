"""`make accept`: hands over to `scripts/inside/accept.py`, in the Python to check."""

import os
import shutil

from ..host import paths
from ..host.errors import Failure


def accept(into: str, keyword: str) -> None:
    """Become the checks' process. Raises `Failure` if `into` is no program."""
    if not into:
        raise Failure("Name the Python whose vLLM to check: make accept INTO=python")
    # Links stay as they are: a virtual environment's Python is one.
    python = shutil.which(os.path.expanduser(into))
    if not python:
        raise Failure(
            f"There is no program {into!r}. "
            "Set INTO to the Python that has vLLM, such as .venv/bin/python."
        )
    script = paths.ROOT / "scripts" / "inside" / "accept.py"
    os.execv(python, [python, str(script), "--", keyword])
