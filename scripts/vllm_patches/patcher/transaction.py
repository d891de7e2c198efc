"""Changes an installed vLLM wholly or not at all.

1. Every new file, and a journal, is written into a work folder.
2. A guard that refuses to be imported replaces `vllm/__init__.py`.
3. The old files move into the work folder, and the new ones out of it.
4. The real `vllm/__init__.py` replaces the guard.

So vLLM is whole unless the guard is there, and then the work folder can undo it all.
Files are only renamed, so nothing is written through a link to an installer's cache.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from ..host.errors import Failure, say
from .installed import INIT, Changes, File, Installed, read
from .journal import Journal, check_folders, is_file, plan

WORK = ".vllm-patcher"
# Later patchers know it by its first line, and find its journal's format there.
_MARK = b"# vLLM is being patched."
_GUARD = (
    _MARK
    + b""" Journal format 1.
raise ImportError(
    "vLLM's patcher is at work, or was stopped halfway. Run it again: "
    "python vllm-<version>.pyz apply"
)
"""
)


@contextmanager
def exclusive(site: Path) -> Iterator[None]:
    """Keep other patchers out, and first undo what a killed one has left."""
    folder = os.open(site, os.O_RDONLY)
    umask = os.umask(0)  # All that is made here is given its mode.
    try:
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for another patcher that is working on {site}")
            fcntl.flock(folder, fcntl.LOCK_EX)
        if _settle(site):
            say("An earlier run was stopped halfway. Its changes are undone.")
        yield
    finally:
        os.umask(umask)
        os.close(folder)


def commit(target: Installed) -> None:
    """Write the pending changes. Raises `Failure`, with none written, if it cannot."""
    site, on_disk = target.site, Installed(target.site, target.info)
    # Bytecode can be marked as always valid, and would then hide the guard.
    first = {path: on_disk.read(path) for path in [INIT, *on_disk.bytecode(INIT)]}
    changes = first | target.pending
    journal = plan(site, changes)
    check_folders(site, journal)
    try:
        _stage(site, journal, changes)
        _swap(site, journal)
    except OSError as error:
        raise Failure(
            f"Cannot write to {site}: {error}. Nothing was changed. Correct that, and "
            "run this again."
        ) from None
    finally:
        _settle(site)


def _stage(site: Path, journal: Journal, changes: Changes) -> None:
    work, like = site / WORK, (site / "vllm").stat()
    for folder in (work, work / "old", work / "new"):
        _make(folder, like.st_mode, like)
    staged = {f"new/{n}": changes[path] for n, path in enumerate(journal.new)} | {
        "new/init": changes[INIT],
        "old/init": read(site / INIT),
        "guard": File(_GUARD, 0o644),
        "journal.json": File(json.dumps(asdict(journal)).encode(), 0o644),
    }
    for name, file in staged.items():
        assert isinstance(file, File)
        _write(work / name, file, like)


def _swap(site: Path, journal: Journal) -> None:
    work, like = site / WORK, (site / "vllm").stat()
    (work / "guard").replace(site / INIT)
    for number, path in enumerate(journal.old):
        (site / path).replace(work / f"old/{number}")
    for path, mode in journal.made.items():
        _make(site / path, mode, like)
    for number, path in enumerate(journal.new):
        (work / f"new/{number}").replace(site / path)
    _remove_if_empty(site, journal.emptied)
    (work / "new/init").replace(site / INIT)


def _settle(site: Path) -> bool:
    """Undo an unfinished swap, and remove the work folder. Returns if there was one."""
    start = (site / INIT).read_bytes().partition(b"\n")[0]
    if unfinished := start.startswith(_MARK):
        if not _GUARD.startswith(start + b"\n"):
            raise Failure("A newer patcher was stopped halfway. Run that one again.")
        if not (site / WORK / "journal.json").exists():
            raise Failure(
                f"A patcher was stopped halfway, and {site / WORK}, which could undo "
                "that, is gone. Reinstall vLLM."
            )
        try:
            _undo(site)
        except OSError as error:
            raise Failure(
                f"Cannot undo a run that stopped halfway: {error}. Correct that, and "
                "run this again. Until then, vLLM refuses to be imported."
            ) from None
    shutil.rmtree(site / WORK, ignore_errors=True)
    return unfinished


def _undo(site: Path) -> None:
    """It may itself be stopped anywhere, and run again."""
    work, like = site / WORK, (site / "vllm").stat()
    journal = Journal(**json.loads((work / "journal.json").read_bytes()))
    shutil.rmtree(work / "new", ignore_errors=True)  # The disk may be full.
    for path in set(journal.new) - set(journal.old):
        if is_file(site / path):
            (site / path).unlink()
    _remove_if_empty(site, journal.made)
    for path, mode in journal.emptied.items():
        if not (site / path).is_dir():
            _make(site / path, mode, like)
    for number, path in reversed(list(enumerate(journal.old))):
        if is_file(saved := work / f"old/{number}"):
            saved.replace(site / path)
    (work / "old/init").replace(site / INIT)


def _write(path: Path, file: File, like: os.stat_result) -> None:
    if file.link:
        path.symlink_to(file.link)
    else:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with os.fdopen(os.open(path, flags, file.mode), "wb") as out:
            out.write(file.data)
        if file.mtime_ns is not None:  # Its bytecode is valid only with this.
            os.utime(path, ns=(file.mtime_ns, file.mtime_ns))
    _hand_over(path, like)


def _make(folder: Path, mode: int, like: os.stat_result) -> None:
    folder.mkdir(mode)
    _hand_over(folder, like)


def _hand_over(path: Path, like: os.stat_result) -> None:
    """Give it to the package's owner, as far as this user may."""
    with suppress(OSError):
        os.lchown(path, like.st_uid if os.geteuid() == 0 else -1, like.st_gid)


def _remove_if_empty(site: Path, folders: dict[str, int]) -> None:
    for folder in (site / path for path in reversed(folders)):
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
