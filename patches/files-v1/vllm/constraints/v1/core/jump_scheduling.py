# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Jump-forward in the scheduler: appends forced tokens, and tells the workers."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm.compat import clear_placeholders
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.utils import check_stop
from vllm.v1.request import Request, RequestStatus

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler


class Jumps:
    """A scheduler's jumps. There are none until the engine core sets `find_forced`."""

    def __init__(self) -> None:
        self.find_forced: Callable[[Request, int], list[int]] | None = None
        """`(request, n)` gives at most n forced ids. The grammar does not move."""
        self._unsent: dict[str, tuple[int, list[int]]] = {}
        self._num_tokens = 0

    def append_forced(
        self, scheduler: "Scheduler", request: Request
    ) -> tuple[list[int], bool]:
        """Append the forced ids to the request.

        Returns those that were appended, and whether they have stopped the request.
        """
        if self.find_forced is None or request.status != RequestStatus.RUNNING:
            return [], False
        room = min(
            request.max_tokens - request.num_output_tokens,
            scheduler.max_model_len - request.num_tokens,
        )
        if not (forced := self.find_forced(request, room)):
            return [], False
        assert request.sampling_params is not None
        is_end = (
            len(forced) == room or forced[-1] == request.sampling_params.eos_token_id
        )
        if not is_end and len(forced) <= _num_tokens_given_up(scheduler):
            return [], False
        if not scheduler.structured_output_manager.accept_tokens(request, forced):
            # The grammar has failed, and will reject the next token too.
            return [], False
        start = request.num_tokens
        for count, token_id in enumerate(forced, 1):
            request.append_output_token_ids(token_id)
            self._num_tokens += 1
            if check_stop(request, scheduler.max_model_len):
                return forced[:count], True
        _drop_guesses(request, start, has_drafts=scheduler.num_spec_tokens > 0)
        self._unsent[request.request_id] = (start, forced)
        return forced, False

    def send_with(self, step: SchedulerOutput) -> None:
        """Give the step the jumps of the requests that it runs."""
        if not self._unsent:
            return
        # A preempted request comes back with all its tokens.
        for req_id in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self._unsent.pop(req_id, None)
        due = [req_id for req_id in self._unsent if req_id in step.num_scheduled_tokens]
        step.jumps = {req_id: self._unsent.pop(req_id) for req_id in due}

    def take_count(self) -> int:
        """How many tokens were jumped since the last call."""
        count, self._num_tokens = self._num_tokens, 0
        return count


def _num_tokens_given_up(scheduler: "Scheduler") -> int:
    """How many tokens a jump may cost.

    The cost is the drafts, a step in flight, and a wait for the prefills' turn.
    """
    config = scheduler.scheduler_config
    num_in_flight = 1 if config.async_scheduling else 0
    num_waiting_steps = config.prefill_schedule_interval - 1
    return scheduler.num_spec_tokens + num_in_flight + num_waiting_steps


def _drop_guesses(request: Request, start: int, has_drafts: bool) -> None:
    """Make the request a prefill of its tokens from `start` on, whatever is in flight.

    A step in flight computes the last sampled token. That work is kept, and what it
    samples is dropped. A drafter will have read the dropped token, so with one, the
    last sampled token is computed again. `Scheduler._handle_stopped_request` drops a
    step for streaming input in the same way: keep the two alike.
    """
    num_kept = start - 1 if has_drafts else start
    request.num_computed_tokens = min(request.num_computed_tokens, num_kept)
    request.is_prefill_chunk = True
    request.spec_token_ids = []
    request.drop_stale_output = True
    request.num_stale_output_tokens = request.num_in_flight_tokens
    clear_placeholders(request)
