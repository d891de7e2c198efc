"""Starts `vllm serve` as users do, with a time limit, and ends all of its processes."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import servers
from vllm_patches.host import process

from .served import Fault

START_SECONDS = 600


@contextmanager
def python(
    arguments: list[str], log: Path, **variables: str
) -> Iterator["subprocess.Popen[bytes]"]:
    """A process of this Python, in the temporary folder, where no `vllm/` lies."""
    command, env = [sys.executable, *arguments], os.environ | variables
    with (
        log.open("wb") as out,
        process.started(
            command, cwd=env["TMPDIR"], env=env, stdout=out, stderr=out
        ) as child,
    ):
        try:
            yield child
        finally:
            child.terminate()  # Killed at once, it would leave its shared memory.
            with suppress(subprocess.TimeoutExpired):
                child.wait(15)


@contextmanager
def serving(arguments: list[str], log: Path, **variables: str) -> Iterator[int]:
    """The port of a ready server. Raises `Fault` if it does not start."""
    port, deadline = servers.free_port(), time.monotonic() + START_SECONDS
    command = ["-m", "vllm.entrypoints.cli.main", "serve", *arguments]
    command += ["--host=127.0.0.1", f"--port={port}"]
    with python(command, log, **variables) as child:
        while not servers.is_healthy(port):
            if child.poll() is not None:
                raise Fault(f"The server did not start: {first_error(log)}")
            if time.monotonic() > deadline:
                raise Fault(f"The server was not ready after {START_SECONDS} s.")
            time.sleep(0.2)
        yield port


def first_error(log: Path) -> str:
    """The first exception in a log, since the later ones follow from it."""
    text = log.read_text(errors="replace")
    # Without the names of processes, and the logger's level, time and place.
    prefix = r"(?m)^(\(.*? pid=\d+\) )*(ERROR [^\]]*\] )?"
    lines = re.sub(prefix, "", text).splitlines()
    for at, line in enumerate(lines):
        if found := re.match(r"[\w.]*?(\w*(Error|Exception)(: .*)?)$", line):
            if "validation error" in line:  # pydantic says why on the next line.
                return " ".join(lines[at + 1 : at + 2]).partition(" [type=")[0].strip()
            asserted = [each.strip() for each in lines[:at][-2:] if "assert " in each]
            return ": ".join([found[1], *asserted])
    return lines[-1] if lines else "It logged nothing."
