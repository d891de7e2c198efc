"""Runs ruff on a file before and after a change."""

import json
import subprocess
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from . import venvs
from .errors import Failure


class Finding(NamedTuple):
    code: str
    message: str
    row: int
    column: int


def new_findings(
    folder: Path, args: list[str], path: str, before: bytes, after: bytes
) -> list[Finding]:
    """What `ruff ARGS` finds in `after` more often than in `before`.

    Both are read as the file `path`, under the settings of `folder`.
    """
    if not (found := _findings(folder, args, path, after)):
        return []
    more = Counter(each.message for each in found)
    more -= Counter(each.message for each in _findings(folder, args, path, before))
    return [each for each in found if each.message in more]


def _findings(folder: Path, args: list[str], path: str, code: bytes) -> list[Finding]:
    options = ["--no-cache", "--output-format=json", f"--stdin-filename={path}"]
    command = [str(venvs.dev().with_name("ruff")), *args, *options]
    done = subprocess.run(command, cwd=folder, input=code, capture_output=True)
    if done.returncode > 1:
        cause = done.stderr.decode().strip().splitlines()[-1]
        raise Failure(f"ruff cannot check it: {cause}. Try `make lock UPGRADE=1`.")
    if done.returncode and not done.stdout:  # `format --check` is silent on stdin.
        return [Finding("format", "Not formatted", 1, 1)]
    return [
        Finding(each["code"], each["message"], **each["location"])
        for each in json.loads(done.stdout or "[]")
    ]
