# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Notes which processor is running, so that one that never returns can be named.

The note can be a file. Another process then reads it even while the processor holds
Python's lock, as a regex that backtracks does.
"""

import mmap
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

_FORM = struct.Struct("d248s")
"""When the call began, by the machine's monotonic clock, or 0; and its label."""
_note: bytearray | mmap.mmap = bytearray(_FORM.size)


class Call(NamedTuple):
    label: str
    began: float

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began


@contextmanager
def running(label: object) -> Iterator[None]:
    """A block in which the note names this processor."""
    _FORM.pack_into(_note, 0, time.monotonic(), str(label).encode(errors="replace"))
    try:
        yield
    finally:
        _FORM.pack_into(_note, 0, 0, b"")


def keep_note_in(path: Path) -> None:
    """From now on, write this process's note into this new file."""
    global _note
    with path.open("x+b", buffering=0) as file:
        file.write(bytes(_FORM.size))
        _note = mmap.mmap(file.fileno(), _FORM.size)


def current_call(path: Path | None = None) -> Call | None:
    """The call that is under way in this process, or in the one that has this file."""
    data = path.read_bytes() if path else bytes(_note)
    began, label = _FORM.unpack(data.ljust(_FORM.size, b"\0"))
    return Call(label.rstrip(b"\0").decode(errors="ignore"), began) if began else None
