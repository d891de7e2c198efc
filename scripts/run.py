"""Entry point of every make target: set up the tools, then run the command.

This file runs on the host's Python and uses only the standard library.
"""

import os
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent


def tools_python() -> Path:
    from vllm_patches.host import files, paths
    from vllm_patches.host.errors import Failure

    lock = paths.TOOLS_LOCK
    home = paths.CACHE / "tools" / files.digest(lock.read_bytes(), sys.version)[:16]
    python, ready = home / "bin" / "python", home / "ready"
    with files.exclusive("tools"):
        if ready.exists() and python.exists():
            link_pip_config(home)
            return python
        print("Installing the build tools", file=sys.stderr)
        if subprocess.call([sys.executable, "-Im", "venv", "--clear", home]):
            raise Failure(
                "Cannot create a virtual environment. "
                "On Debian and Ubuntu, install python3-venv."
            )
        link_pip_config(home)
        install = ["pip", "install", "--require-hashes", "--no-deps", "-r", str(lock)]
        done = subprocess.run([python, "-Im", *install], capture_output=True, text=True)
        if done.returncode:
            cause = "\n".join(done.stderr.splitlines()[-3:])
            raise Failure(
                f"Cannot install the build tools:\n{cause}\n"
                "Check that pip reaches your package index (`pip config list`)."
            )
        ready.touch()
    return python


def link_pip_config(home: Path) -> None:
    """Let the tools see a pip.conf that belongs to the caller's environment."""
    ours, theirs = home / "pip.conf", Path(sys.prefix, "pip.conf")
    if ours.resolve() != theirs.resolve():
        ours.unlink(missing_ok=True)
        if theirs.exists():
            ours.symlink_to(theirs)


def main() -> None:
    python = tools_python()
    start = (
        f"import sys; sys.path.insert(0, {str(SCRIPTS)!r}); "
        "from vllm_patches.cli import main; main()"
    )
    os.execv(python, [str(python), "-Ic", start, *sys.argv[1:]])


if __name__ == "__main__":
    if sys.hexversion < 0x030B0000:
        sys.exit("error: Python 3.11 or newer is needed: make PYTHON=python3.11 ...")
    sys.path.insert(0, str(SCRIPTS))
    from vllm_patches.host.errors import reported

    with reported():
        main()
