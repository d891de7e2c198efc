# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The trial process: compiles each constraint in a child that can be killed.

It is run as a script, because importing `vllm` takes longer than a check may.
"""

import os
import pickle
import resource
import signal
import socket
import sys
import time
import types
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from .compiler import Compiler
    from .constraint import Library

MAX_MEMORY = 2 << 30


def _load_compiler() -> "Compiler":
    """Empty packages stand in for the two whose `__init__` would import torch."""
    for name in ("vllm", "vllm.logits_specs"):
        sys.modules[name] = types.ModuleType(name)
    sys.modules["vllm.logits_specs"].__path__ = [str(Path(__file__).parents[1])]
    # The libraries import torch if they can, and work without it.
    sys.modules["torch"] = None  # type: ignore[assignment]
    sys.path[:] = pickle.load(sys.stdin.buffer)
    table = pickle.load(sys.stdin.buffer)
    from vllm.logits_specs.compile.compiler import Compiler

    return Compiler(table)


def _run_trial(compiler: "Compiler", job: socket.socket) -> None:
    """Answer with the error, or the seconds. A child that dies answers nothing."""
    with job.makefile("rwb") as stream:
        constraint, seconds = pickle.load(stream)
        os.nice(5)
        with suppress(OSError, ValueError):
            used = int(Path("/proc/self/statm").read_text().split()[0])
            limit = used * resource.getpagesize() + MAX_MEMORY
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # SIGALRM's default action ends the process even inside native code.
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            compiler.compile(constraint)
            pickle.dump(time.process_time(), stream)
        except ValueError as e:
            pickle.dump(str(e), stream)


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Leaves no zombies.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    jobs = socket.socket(fileno=int(sys.argv[1]))
    compiler = _load_compiler()
    while True:
        library, fds, _, _ = socket.recv_fds(jobs, 64, 1)
        if not fds:  # The engine has gone.
            return
        with socket.socket(fileno=fds[0]) as job:
            with suppress(Exception):  # The child meets it again, and reports it.
                compiler.prepare(cast("Library", library.decode()))
            if os.fork() == 0:
                try:
                    _run_trial(compiler, job)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main()
