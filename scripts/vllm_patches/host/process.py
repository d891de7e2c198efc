"""Child processes that end when the command does."""

import os
import re
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from . import paths
from .errors import Failure

Command = Sequence[str | Path]

# vLLM and Ray otherwise look up outside addresses and send usage statistics.
PRIVATE = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def environment(**extra: str) -> dict[str, str]:
    """The caller's environment, less what would redirect or slow another Python.

    Our environments come without bytecode. Were it never written, each start of an
    engine would compile PyTorch and vLLM afresh.
    """
    leaks = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "PYTHONDONTWRITEBYTECODE")
    return {k: v for k, v in os.environ.items() if k not in leaks} | extra


@contextmanager
def started(command: Command, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Start a command; on leaving, end it and everything that it started."""
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, start_new_session=True, **options
    ) as child:
        try:
            yield child
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def run_interruptibly(command: Command, **options: Any) -> int:
    """The command's exit status. An interrupt is passed on to it.

    For a command that has things of its own to clean up when it is interrupted.
    """
    with started(command, **options) as child:
        try:
            return child.wait()
        except KeyboardInterrupt:
            child.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                child.wait(120)
            raise


def log_file(name: str) -> Path:
    """The path of the log of that name. Its folder is made if need be."""
    paths.LOGS.mkdir(parents=True, exist_ok=True)
    return paths.LOGS / f"{name}.log"


def run_logged(
    what: str, command: Command, env: Mapping[str, str], cwd: Path = paths.ROOT
) -> None:
    """Run a command quietly. If it fails, show the end of its log."""
    log = log_file(what.lower().replace(" ", "-"))
    with (
        log.open("wb") as out,
        started(command, stdout=out, stderr=out, env=env, cwd=cwd) as child,
    ):
        if child.wait() == 0:
            return
    # A traceback's frames stay in the log; its last line names the cause.
    text = re.sub(r"Traceback \(most.*\n( .*\n)*", "", log.read_text(errors="replace"))
    *earlier, last = text.strip().split("\n")
    errors = [line for line in earlier[:-4] if "error:" in line]
    cause = "\n".join(f"  {line[:300]}" for line in [*errors[:3], *earlier[-4:], last])
    raise Failure(f"{what} failed:\n{cause}\nThe full log is {paths.shown(log)}.")
