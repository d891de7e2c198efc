# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Gives the grammars the drafts of a step whose sampling is not deferred."""

from typing import TYPE_CHECKING

from vllm.v1.core.sched.output import SchedulerOutput

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore


def fetch_drafts_for_grammars(core: "EngineCore", step: SchedulerOutput) -> None:
    """Put the real drafts in place of async scheduling's placeholders in `step`.

    Nothing is masked after a placeholder. A constrained request has them here if it has
    sat out a step, as in a pause.
    """
    if not (core.async_scheduling and step.has_structured_output_requests):
        return
    if step.scheduled_spec_decode_tokens and (
        drafts := core.model_executor.take_draft_token_ids()
    ):
        core.scheduler.update_draft_token_ids_in_output(drafts, step)
