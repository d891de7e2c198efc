# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Tells of a processor that has not returned: in the log, and to health checks.

A worker keeps a note of its running processor in a file beside the engine's sockets.
"""

import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from functools import cache
from multiprocessing.util import Finalize
from pathlib import Path

from vllm import envs
from vllm.limits.settings import PROCESSOR_SECONDS
from vllm.logger import init_logger
from vllm.logits_specs.runtime.watch import Call, current_call, keep_note_in
from vllm.utils import random_uuid

logger = init_logger(__name__)

_PREFIX = "vllm-processor-{}-"


def watch_this_worker(instance_id: str) -> None:
    """Let front ends on this machine see its calls, and log one that takes too long.

    Call it on the thread that runs processors.
    """
    path = Path(envs.VLLM_RPC_BASE_PATH, _PREFIX.format(instance_id) + random_uuid())
    try:
        keep_note_in(path)
    except OSError as e:
        logger.warning("Health checks cannot see this worker's processors: %s", e)
    # Unlike `atexit`, it also runs in a forked worker.
    Finalize(None, path.unlink, kwargs={"missing_ok": True}, exitpriority=0)
    _start_logging(os.getpid(), threading.get_ident())


def find_stall(instance_id: str) -> Call | None:
    """The call that a worker of this engine has been in for too long, if any.

    None also if the notes cannot be read, as when this process has no file descriptor
    left. That says nothing about the engine.
    """
    pattern = _PREFIX.format(instance_id) + "*"
    with suppress(OSError):
        for path in Path(envs.VLLM_RPC_BASE_PATH).glob(pattern):
            if call := _if_stalled(current_call(path)):
                return call
    return None


def describe(call: Call) -> str:
    return (
        f"{call.label} has not returned for {PROCESSOR_SECONDS} s, and all requests "
        "wait for it. Mend it and restart the engine, or raise "
        f"{PROCESSOR_SECONDS.variable}."
    )


def _if_stalled(call: Call | None) -> Call | None:
    return call if call and call.seconds > PROCESSOR_SECONDS.value else None


@cache
def _start_logging(pid: int, thread_id: int) -> None:
    def log_stalls() -> None:
        logged = None
        while True:
            time.sleep(1)
            if (call := _if_stalled(current_call())) and call != logged:
                frame, logged = sys._current_frames().get(thread_id), call
                stack = traceback.format_stack(frame, limit=8) if frame else []
                logger.error("%s It is at:\n%s", describe(call), "".join(stack))

    threading.Thread(target=log_stalls, name="processor_watch", daemon=True).start()
