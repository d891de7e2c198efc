# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The trial process: forks children that compile, and that may be killed."""

import ctypes
import gc
import os
import resource
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Literal, Protocol

_THREAD_STACK = 8 << 20
_MAX_ERROR_LENGTH = 4000
_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)


class Job(Protocol):
    """Something to compile, such as a `Constraint`."""

    @property
    def library(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def key(self) -> bytes: ...


class JobCompiler(Protocol):
    """Compiles jobs in the trial process.

    It is pickled, and its module must not need torch.
    """

    def prepare(self, library: Any) -> None:
        """Build what the library's jobs share. No job is charged for the time."""

    def try_out(self, job: Any, /) -> bytes:
        """What the engine needs of the result. Raises `ValueError` if it is wrong."""


@dataclass(frozen=True)
class Answer:
    seconds: float
    """Processor time, of all threads together."""
    error: str | None = None
    ran_out_of: Literal["time", "memory", "stack"] | None = None
    result: bytes = b""


def take_orders(fileno: int, engine: int, compiler: JobCompiler, memory: int) -> None:
    """Start a child for each connection that arrives, until the engine has gone."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Leaves no zombies.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    orders = socket.socket(fileno=fileno)
    # A process that the engine has forked may keep the socket open after it.
    while os.getppid() == engine:
        if not wait([orders], timeout=1):
            continue
        library, fds, _, _ = socket.recv_fds(orders, 64, 1)
        if not fds:
            return
        with Connection(fds[0]) as connection:
            with suppress(Exception):  # The child meets it again, and reports it.
                compiler.prepare(library.decode())
            with suppress(OSError):  # The engine sees the connection close.
                _in_a_child(_watch_child, connection, compiler, memory, orders)


def _in_a_child(work: Callable[..., None], *arguments: object) -> int:
    """Fork a process that runs `work`, and return its id.

    The child ends after the work, or when this process does.
    """
    parent = os.getpid()
    if pid := os.fork():
        return pid
    try:
        _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() == parent:
            work(*arguments)
    finally:
        os._exit(0)


def _watch_child(
    connection: Connection, compiler: JobCompiler, memory: int, orders: socket.socket
) -> None:
    """Run a child that compiles, and tell the engine how the child ended.

    For a signal that stands for a limit, that is an `Answer`; else the exit status.
    """
    orders.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, status, usage = os.wait4(_in_a_child(_serve, connection, compiler, memory), 0)
    code, seconds = os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime
    answers: dict[int, Answer] = {
        signal.SIGPROF: Answer(seconds, ran_out_of="time"),
        signal.SIGABRT: Answer(seconds, ran_out_of="memory"),
        signal.SIGSEGV: Answer(seconds, ran_out_of="stack"),
    }
    connection.send(answers.get(-code, code))


def _serve(connection: Connection, compiler: JobCompiler, memory: int) -> None:
    _limit_resources(memory)
    # Rewriting makes many objects and little garbage: collecting took a third of it.
    gc.freeze()
    gc.set_threshold(200_000)
    connection.send(os.getpid())
    while True:
        job, seconds = connection.recv()
        start, error, has_memory, result = time.process_time(), None, True, b""
        # SIGPROF's default action ends the process even inside native code.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            result = compiler.try_out(job)
        except MemoryError:
            has_memory = False
        except BaseException as e:  # A panic in Rust is no `Exception`.
            error = str(e)[:_MAX_ERROR_LENGTH]  # It is remembered.
        signal.setitimer(signal.ITIMER_PROF, 0)
        seconds = time.process_time() - start
        connection.send(
            Answer(seconds, error, None if has_memory else "memory", result)
        )


def _limit_resources(memory: int) -> None:
    os.nice(5)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # What fits here must fit a thread of the engine, which has 2 MiB if none is set.
    stack, most = resource.getrlimit(resource.RLIMIT_STACK)
    of_a_thread = 2 << 20 if stack == resource.RLIM_INFINITY else stack
    resource.setrlimit(resource.RLIMIT_STACK, (of_a_thread * 3 // 4, most))
    _set_stack_of_new_threads(min(of_a_thread, _THREAD_STACK))
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    with suppress(ValueError):  # The host's own limit is lower.
        resource.setrlimit(resource.RLIMIT_DATA, (used + memory, used + memory))


def _set_stack_of_new_threads(size: int) -> None:
    """Set the default stack size of this process's new threads.

    Each would get all of `ulimit -s`, and even unused, that counts as data.
    """
    attributes = (ctypes.c_long * 32)()  # Room for any `pthread_attr_t`.
    _libc.pthread_attr_init(attributes)
    _libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(size))
    _libc.pthread_setattr_default_np(attributes)
    _libc.pthread_attr_destroy(attributes)
