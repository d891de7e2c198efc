"""A function for each row. It takes a `Served`, and raises `Fault` if the row fails."""

from collections.abc import Callable

from ..served import Served
from . import constraints, failures, sampling, weights

CHECKS: dict[str, Callable[[Served], None]] = {
    check.__name__: check
    for check in (
        constraints.response_format,
        constraints.tool_calls,
        constraints.guided_fields,
        constraints.jump_forward,
        constraints.rollouts,
        sampling.processors,
        sampling.samplers,
        weights.padding,
        weights.mismatched_rows,
        weights.added_tokens,
        weights.draft_model,
        weights.broken_checkpoint,
        failures.limits,
        failures.slow_constraint,
        failures.failing_request,
    )
}
