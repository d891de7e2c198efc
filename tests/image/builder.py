"""buildah, a copy of the checkout, and containers on this host's loopback."""

import contextlib
import ctypes
import fcntl
import json
import os
import secrets
import shutil
import signal
import socket
import struct
import subprocess
import time
import urllib.request
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
PASSWORD = "password-of-the-index"
# The containers share this host's network.
PRIVATE = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def only_loopback():
    """Moves this thread, and what it starts, to a network that has nothing else."""
    libc, clone_newnet, set_flags, up = ctypes.CDLL(None), 0x40000000, 0x8914, 1
    with open("/proc/thread-self/ns/net") as original:
        assert libc.unshare(clone_newnet) == 0, "A network namespace is not permitted."
        try:
            with socket.socket() as any_socket:
                fcntl.ioctl(any_socket, set_flags, struct.pack("16sH22x", b"lo", up))
            yield
        finally:
            assert libc.setns(original.fileno(), clone_newnet) == 0


def fetch(url, body=None):
    data = body and json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(request, timeout=600) as response:
        return response.read()


def wait_for(url, child):
    deadline = time.monotonic() + 600
    while True:
        with contextlib.suppress(OSError):
            return fetch(url)
        alive = child.poll() is None and time.monotonic() < deadline
        assert alive, child.log.read_text()[-5000:]
        time.sleep(0.5)


@contextlib.contextmanager
def running(command, log, **options):
    with (
        log.open("w") as out,
        subprocess.Popen(
            command, stdout=out, stderr=out, stdin=subprocess.DEVNULL, **options
        ) as child,
    ):
        child.log = log
        try:
            yield child
        finally:
            _stop(child.pid)


def _stop(pid):
    """Without a PID namespace, a container's processes outlive buildah."""
    family = [pid]
    for member in family:
        for tasks in Path(f"/proc/{member}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                family += map(int, tasks.read_text().split())
    for member in reversed(family):
        with contextlib.suppress(ProcessLookupError):
            os.kill(member, signal.SIGKILL)


class Builder(contextlib.AbstractContextManager):
    def __init__(self, home, registry):
        self.home = home
        home.mkdir()
        (home / "storage.conf").write_text(
            f'[storage]\ndriver = "overlay"\ngraphroot = "{home}/graph"\n'
            f'runroot = "{home}/run"\n'
        )
        (home / "registries.conf").write_text(
            f'[[registry]]\nlocation = "{registry}"\ninsecure = true\n'
        )
        self.env = os.environ | {
            "CONTAINERS_STORAGE_CONF": str(home / "storage.conf"),
            "CONTAINERS_REGISTRIES_CONF": str(home / "registries.conf"),
            "BUILDAH_ISOLATION": "chroot",
        }

    def __exit__(self, *_):
        self.buildah("rm", "--all")
        subprocess.run(["umount", "--quiet", self.home / "graph" / "overlay"])
        shutil.rmtree(self.home)

    def buildah(self, *args):
        command = ["buildah", *args]
        return subprocess.check_output(command, env=self.env, text=True).strip()

    def inspect(self, name):
        return json.loads(self.buildah("inspect", "--type=image", name))

    def image(self, release, device, base):
        checkout = self.home / "checkout"
        for folder in ("scripts", "patches"):
            shutil.copytree(REPO / folder, checkout / folder)
        for name in ("Makefile", "Containerfile", "pyproject.toml"):
            shutil.copy(REPO / name, checkout)
        # Credentials for a host that the build never asks.
        netrc = self.home / "netrc"
        own = Path(os.environ.get("NETRC") or "~/.netrc").expanduser()
        login = f"\nmachine index.invalid login me password {PASSWORD}\n"
        netrc.write_text((own.read_text() if own.exists() else "") + login)
        self.env |= {
            "NETRC": str(netrc),
            "PIP_TRUSTED_HOST": f"{PASSWORD}.invalid "
            + os.environ.get("PIP_TRUSTED_HOST", ""),
            "MAKEFLAGS": "",
            "RELEASE": release,
            "DEVICE": device,
            "BASE_IMAGE": base,
            "CONTAINER_TOOL": "buildah",
        }
        return Image(self, self.make("image", "TAG=first"))

    def make(self, *args):
        start = time.monotonic()
        command, checkout = ["make", "-s", *args], self.home / "checkout"
        done = subprocess.run(
            command, cwd=checkout, env=self.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-2000:]
        assert PASSWORD not in done.stdout + done.stderr
        print(f"\nmake {' '.join(args)}: {time.monotonic() - start:.0f} s")
        return done.stdout.strip()


class Image:
    def __init__(self, builder, name):
        self.builder, self.name = builder, name
        self.info = builder.inspect(name)
        self.config = self.info["Docker"]["config"]
        self.layers = self.info["Docker"]["rootfs"]["diff_ids"]

    def command(self, *args, shared=None, user=None, **env):
        """Runs `args` in a new container, by default as the image's user."""
        container = self.builder.buildah("from", "--pull-never", self.name)
        options = [f"--env={name}={value}" for name, value in (PRIVATE | env).items()]
        options += [f"--volume={path}:{at}" for at, path in (shared or {}).items()]
        options += [f"--user={user}"] if user else []
        return ["buildah", "run", *options, container, "--", *args]

    def run(self, *args, **options):
        command = self.command(*args, **options)
        return subprocess.check_output(command, env=self.builder.env, text=True).strip()

    def start(self, *args, **options):
        command = self.command(*args, **options)
        log = self.builder.home / f"{command[command.index('--') - 1]}.log"
        return running(command, log, env=self.builder.env)
