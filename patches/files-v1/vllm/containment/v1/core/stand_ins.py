# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Cleans up after a request in whose place a worker ran something else."""

from typing import TYPE_CHECKING

from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler


def uncache_stand_in(
    scheduler: "Scheduler", step: SchedulerOutput, req_id: str, error: RequestError
) -> None:
    """Evict a stand-in's blocks from the prefix cache, as they may lack some images.

    The scheduler caches blocks before they are computed, so a retry would reuse them.
    """
    if error.code != "stand_in":
        return
    cache = scheduler.kv_cache_manager
    groups = list(cache.get_block_ids(req_id))
    for new in step.scheduled_new_reqs:
        if new.req_id == req_id:  # An abort may have freed them already.
            groups += new.block_ids
    cache.evict_blocks({block_id for group in groups for block_id in group})
