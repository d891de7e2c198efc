"""File handling that survives editors, interrupts and concurrent commands."""

import codecs
import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import paths
from .errors import Failure, say


def read_typed(path: Path) -> str:
    """Read a file that people edit, whatever its BOM and line endings."""
    try:
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return "\n".join(data.decode("utf-16" if wide else "utf-8-sig").splitlines())
    except FileNotFoundError:
        raise Failure(f"{paths.shown(path)} is missing. Restore it.") from None
    except UnicodeDecodeError:
        raise Failure(f"{paths.shown(path)} is not UTF-8. Save it so.") from None


def read_record(path: Path, key: str, form: str) -> dict[str, str]:
    """The digest for each key in a record. Empty if there is no such file.

    A record has `#` comments, and lines of a key that matches the pattern `key` and a
    SHA-256. Raises `Failure` for any other line, with `form` as the way to write it.
    """
    found: dict[str, str] = {}
    lines = read_typed(path).splitlines() if path.exists() else []
    for number, typed in enumerate(lines, 1):
        if not (text := " ".join(typed.partition("#")[0].split())):
            continue
        where = f"{paths.shown(path)}, line {number}"
        if not (entry := re.fullmatch(rf"(?i)({key}) (sha256:[0-9a-f]{{64}})", text)):
            raise Failure(f"{where}: write `{form} sha256:<digest>`.")
        if found.setdefault(entry[1], entry[2].lower()) != entry[2].lower():
            raise Failure(f"{where}: {entry[1]} has two digests. Remove the wrong one.")
    return found


def add_to_record(path: Path, header: str, line: str) -> None:
    """Append a line to a record. A new record starts with `header`."""
    earlier = read_typed(path).splitlines() if path.exists() else [header]
    write(path, "\n".join([*earlier, line, ""]).encode())


def sha256(path: Path) -> str:
    """The file's SHA-256, in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(*parts: bytes | str) -> str:
    """A cache key for everything that decides a result."""
    total = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        total.update(hashlib.sha256(data).digest())
    return total.hexdigest()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name that becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write(path: Path, data: bytes, mode: int = 0o644) -> None:
    """Replace the file in one step, making its folder if need be."""
    with replacing(path) as partial:
        partial.write_bytes(data)
        partial.chmod(mode)


@contextmanager
def exclusive(name: str) -> Iterator[None]:
    """Hold a lock that the kernel frees however the process ends."""
    path = paths.CACHE / "locks" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for another command that is working on {name}")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextmanager
def fresh_folder(path: Path) -> Iterator[Path]:
    """An empty folder at a fixed path, so that a killed run's leftovers go too."""
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(parents=True)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
