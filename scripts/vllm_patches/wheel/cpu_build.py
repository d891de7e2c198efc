"""Compiles the CPU kernels with upstream's own build, cached by content.

Changes to the Python package are no input, so editing them never recompiles.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from ..host import files, paths, process, venvs
from ..host.errors import Failure, say
from ..series import sdist
from ..series.pin import Release
from ..series.sdist import Changes

_SETTINGS = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_PORTABLE": "1",
    "CMAKE_BUILD_TYPE": "Release",
    "CMAKE_ARGS": "-DCMAKE_SKIP_RPATH=ON",
}


def base_wheel(release: Release, changes: Changes) -> Path:
    """The path of the compiled wheel with these changes to its build."""
    compiler = _compiler()
    key = files.digest(
        release.sdist.sha256,
        release.build_lock.read_bytes(),
        compiler,
        repr((_SETTINGS, platform.machine(), platform.libc_ver())),
        *(files.digest(p, f.data if f else b"") for p, f in sorted(changes.items())),
    )
    home = paths.CACHE / "cpu" / key[:16]
    with files.exclusive("cpu-kernels"):
        if not any(home.glob("*.whl")):
            _compile(release, changes, home)
    (wheel,) = home.glob("*.whl")
    return wheel


def _compiler() -> str:
    """The compiler's version line."""
    command = shlex.split(os.environ.get("CXX") or "g++")
    if not shutil.which(command[0]):
        raise Failure(
            f"The CPU wheel needs a C++ compiler, and {command[0]} was not found. "
            "Install g++ 12 or newer, or name one in CXX."
        )
    done = subprocess.run([*command, "--version"], capture_output=True, text=True)
    if done.returncode:
        raise Failure(f"The compiler {command[0]} does not run. Name another in CXX.")
    return done.stdout.partition("\n")[0]


def _compile(release: Release, changes: Changes, home: Path) -> None:
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise Failure(
            "The CPU wheel needs Python's C headers. "
            f"Install them (on Debian: python3.{sys.version_info.minor}-dev)."
        )
    venv = paths.CACHE / "envs" / f"build-{release.version}"
    python = venvs.ensure(venv, release.build_lock)
    say("Compiling the CPU kernels: some minutes, and only once")
    with files.fresh_folder(paths.CACHE / "cpu" / "work") as work:
        for path, file in sdist.read(release):
            sdist.place({path: file}, work)
        sdist.place(changes, work)
        env = {
            name: value
            for name, value in process.environment().items()
            if not name.startswith(("VLLM_", "CMAKE_", "GIT_", "LDFLAGS"))
        }
        env |= _SETTINGS | {
            "VLLM_VERSION_OVERRIDE": f"{release.version}+cpu",
            "PATH": f"{python.parent}{os.pathsep}{env['PATH']}",
            "CXX": env.get("CXX") or "g++",
            # Keeps this machine's paths out of the kernels' error messages.
            "CXXFLAGS": shlex.join(
                [f"-ffile-prefix-map={work}=.", f"-ffile-prefix-map={venv}=."]
            ),
            # Without it, setuptools-scm finds the enclosing checkout.
            "GIT_CEILING_DIRECTORIES": str(work.parent),
        }
        command = [str(python), "setup.py", "bdist_wheel", "--py-limited-api=cp311"]
        process.run_logged("Compiling the CPU kernels", command, env, cwd=work)
        (built,) = work.glob("dist/*.whl")
        home.mkdir(exist_ok=True)
        built.rename(home / built.name)
