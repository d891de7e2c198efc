"""Runs ruff under the settings of an upstream checkout."""

import re
import subprocess
from collections import Counter
from pathlib import Path

from ..host import git, venvs
from ..host.errors import Failure, indented


def check(upstream: Path, name: str) -> None:
    """Refuse the patch `name`, which is in the index, for findings that HEAD lacks.

    Our ruff may be newer than upstream's, and object to upstream's own lines.
    """
    changed = ["diff", "--cached", "--name-only", "--diff-filter=d", "--", "*.py"]
    new = []
    for path in git.text(upstream, *changed).splitlines():
        if found := _findings(upstream, path, (upstream / path).read_bytes()):
            original = git.run(upstream, "show", f"HEAD:{path}").stdout
            known = Counter(map(_kind, _findings(upstream, path, original)))
            more = Counter(map(_kind, found)) - known
            new += [line for line in found if _kind(line) in more]
    if new:
        raise Failure(
            f"Upstream's ruff settings reject {name}:\n"
            + indented(new)
            + "Correct the patch or its test, and stage it again."
        )


def _findings(upstream: Path, path: str, code: bytes) -> list[str]:
    source = ["--force-exclude", f"--stdin-filename={path}"]
    checked = _ruff(upstream, "check", "--output-format=concise", *source, code=code)
    unformatted = _ruff(upstream, "format", "--check", *source, code=code).returncode
    findings = checked.stdout.decode().splitlines()
    if unformatted:
        findings.append(f"{path}: not formatted")
    return findings


def _kind(finding: str) -> str:
    return re.sub(r":\d+:\d+:", ":", finding)


def _ruff(
    upstream: Path, *args: str | Path, code: bytes = b""
) -> subprocess.CompletedProcess[bytes]:
    ruff = venvs.dev().with_name("ruff")
    done = subprocess.run(
        [ruff, *args, "--quiet", "--no-cache"],
        cwd=upstream,
        input=code,
        capture_output=True,
    )
    if done.returncode > 1:
        cause = done.stderr.decode().strip().splitlines()[-1]
        raise Failure(f"ruff cannot check it: {cause}. Try `make lock UPGRADE=1`.")
    return done
