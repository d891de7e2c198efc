"""A compiler for trials that starts threads as xgrammar does, or never wakes up."""

import threading
from typing import NamedTuple


class OddJob(NamedTuple):
    kind: str
    library: str = "odd"
    key: bytes = b"odd"


class OddCompiler:
    def prepare(self, library):
        pass

    def try_out(self, job):
        done = threading.Event()
        try:
            for _ in range(8):
                threading.Thread(target=done.wait).start()
            if job.kind == "sleep":
                done.wait()
        finally:
            done.set()
        return b""
