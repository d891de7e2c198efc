"""Runs git, unaffected by the user's settings and by enclosing repositories."""

import os
import subprocess
from pathlib import Path

from .errors import Failure


def run(
    cwd: Path, *args: str | Path, stdin: bytes = b"", as_user: bool = False
) -> subprocess.CompletedProcess[bytes]:
    """git's result, whether or not it failed.

    `as_user` keeps the user's settings, which fetching needs for its credentials.
    """
    env = {k: v for k, v in os.environ.items() if not k.startswith("GIT_")} | {
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_CEILING_DIRECTORIES": str(cwd.resolve().parent),
        "LC_ALL": "C",
    }
    settings = ["safe.directory=*", "core.quotePath=false", "core.autocrlf=false"]
    settings += ["user.name=vllm-patches", "user.email="]
    if as_user:
        local = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
        env, settings = {k: v for k, v in os.environ.items() if k not in local}, []
    options = [word for setting in settings for word in ("-c", setting)]
    try:
        return subprocess.run(
            ["git", *options, *args], cwd=cwd, env=env, input=stdin, capture_output=True
        )
    except FileNotFoundError:
        raise Failure("git is not installed. Install it and try again.") from None


def output(cwd: Path, *args: str | Path, stdin: bytes = b"") -> bytes:
    """git's standard output. Raises `Failure` with git's message if it fails."""
    done = run(cwd, *args, stdin=stdin)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip()
        raise Failure(f"git {args[0]} failed: {cause}")
    return done.stdout


def text(cwd: Path, *args: str | Path) -> str:
    """As `output`, decoded and stripped."""
    return output(cwd, *args).decode().strip()


def resolve(cwd: Path, name: str) -> str | None:
    """The object that a ref names, if it exists."""
    done = run(cwd, "rev-parse", "--verify", "--quiet", "--end-of-options", name)
    return done.stdout.decode().strip() or None


def is_ancestor(cwd: Path, earlier: str, later: str) -> bool:
    """Whether the commit `later` is `earlier`, or comes after it."""
    return run(cwd, "merge-base", "--is-ancestor", earlier, later).returncode == 0


def gitlink(checkout: Path) -> str | None:
    """The commit that the checkout records for `vllm/`, if any."""
    entry = run(checkout, "ls-files", "--stage", "vllm").stdout.decode().split()
    return entry[1] if entry[:1] == ["160000"] else None


def hold_gitlink(checkout: Path) -> None:
    """Keep `git commit -a` from moving the gitlink to the patched branch."""
    output(checkout, "update-index", "--skip-worktree", "vllm")
