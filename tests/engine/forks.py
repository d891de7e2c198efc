"""Starts vLLM's processes as copies of one that has already imported it.

A spawned process spends ten seconds on imports. Here it comes from a fork server,
which is a copy of its parent from before that did anything else. As with spawn, it
gets its arguments as pickle, and its parent's environment and output.
"""

import atexit
import multiprocessing
import os
import pickle
import runpy
import socket
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import connection, forkserver, popen_forkserver, reduction
from multiprocessing.context import SpawnProcess

import cloudpickle


def replace_spawn():
    """Make all that this process spawns a copy of it as it is now."""
    SpawnProcess._Popen = staticmethod(lambda p: popen_forkserver.Popen(_Child(p)))
    _start_fork_server()


def _start_fork_server():
    """Python's own would be a new interpreter, which imports everything again."""
    server, address = forkserver._forkserver, connection.arbitrary_address("AF_UNIX")
    alive_r, alive_w = os.pipe()
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        sys.stdout.flush()
        if not (pid := os.fork()):
            try:
                for fd in (alive_w, *(forkserver.get_inherited_fds() or ())):
                    os.close(fd)
                forkserver.main(listener.detach(), alive_r, [])
            finally:
                os._exit(0)
    os.close(alive_r)
    server._forkserver_address, server._forkserver_pid = address, pid
    server._forkserver_alive_fd = alive_w


class _Child:
    """A `Process` on its way to the fork server, with what spawn would hand down."""

    def __init__(self, process):
        self.process, self._name = process, process.name

    def __getstate__(self):
        return {
            "pickled": bytes(reduction.ForkingPickler.dumps(self.process)),
            "environment": dict(os.environ),
            "output": {fd: reduction.DupFd(fd) for fd in (1, 2)},
        }

    def _bootstrap(self, parent_sentinel):
        # Only what differs: `setproctitle` finds its place by the first variable's.
        for name in os.environ.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update(self.environment.items() - os.environ.items())
        for fd, parents in self.output.items():
            os.dup2(parents.detach(), fd)
        _start_fork_server()  # Its own, so that its children are its descendants.
        status = pickle.loads(self.pickled)._bootstrap(parent_sentinel)
        atexit._run_exitfuncs()
        return status


def result_of(function):
    """What the function, which may be a lambda, returns in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call, cloudpickle.dumps(function)).result()


def _call(pickled):
    return pickle.loads(pickled)()


class Script:
    """A running Python script, with the part of `Popen` that the tests use.

    Its output is appended to the files of the two paths.
    """

    def __init__(self, command, stdout, stderr):
        self.args = list(map(str, command))
        self._process = multiprocessing.get_context("spawn").Process(
            target=_run, args=(self.args, stdout, stderr), name="MainProcess"
        )
        self._process.start()
        self.pid, self.terminate = self._process.pid, self._process.terminate

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()


def _run(command, stdout, stderr):
    for fd, path in ((1, stdout), (2, stderr)):
        with open(path, "a") as file:
            os.dup2(file.fileno(), fd)
    sys.argv = command
    try:
        runpy.run_path(command[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()
