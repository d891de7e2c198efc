# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Checks a request's own constraint before a tool parser adds to it."""

from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from vllm.constraints.trials.lanes import TooCostly, Trials
from vllm.constraints.v1.frontend.grammar_checks import (
    SOURCE,
    as_request_errors,
    check_schema_nesting,
    make_admission,
)
from vllm.constraints.v1.frontend.grammar_jobs import job_for
from vllm.constraints.v1.frontend.xgrammar_parsing import xgrammar_verdict
from vllm.constraints.v1.standard_fields import has_only_xgrammars_keywords, schema_of
from vllm.constraints.waiting import Check, run_check_async
from vllm.exceptions import RetryableRequestError, VLLMValidationError
from vllm.limits.settings import GRAMMAR_SECONDS
from vllm.sampling_params import StructuredOutputsParams

if TYPE_CHECKING:
    from vllm.renderers.online_renderer import OnlineRenderer

_trials: WeakKeyDictionary["OnlineRenderer", Trials] = WeakKeyDictionary()
"""Keeps them alive in a server that only renders. Any other shares its engine's."""


async def check_constraint(request: Any, renderer: "OnlineRenderer") -> None:
    """Refuse a broken structural tag, or a constraint that beam search would ignore.

    xgrammar's parser runs in a trial. Its verdict also tells rendering whether a format
    can be offered beside tools.

    Raises `VLLMValidationError` or `RetryableRequestError`.
    """
    xgrammar_verdict.set(None)
    given = request.extract_structured_outputs()
    choice = request.tool_choice if getattr(request, "tools", None) else "none"
    choice = getattr(choice, "mode", choice)
    if getattr(request, "use_beam_search", False) and (
        given or choice not in (None, "none", "auto")
    ):
        raise VLLMValidationError(
            "Beam search would ignore structured_outputs, response_format and a "
            "required tool call. Remove them, or use_beam_search.",
            parameter="use_beam_search",
        )
    if not given or (given.structural_tag is None and choice != "auto"):
        return
    if getattr(given, "exact_tag", None) == (given.structural_tag or ""):
        xgrammar_verdict.set(False)  # An earlier turn has made it, only for `exact`.
        return
    if renderer not in _trials:
        _trials[renderer] = make_admission(renderer.renderer.config)
    check = _parses(given, _trials[renderer])
    xgrammar_verdict.set(await run_check_async(check, RetryableRequestError))
    if given.structural_tag is not None and not xgrammar_verdict.get():
        is_own = given is request.structured_outputs
        name = "structured_outputs" if is_own else "response_format"
        raise VLLMValidationError(
            f"Invalid {name} structural_tag specification.", parameter=name
        )


def _parses(given: StructuredOutputsParams, trials: Trials) -> Check[bool]:
    check_schema_nesting(given)
    job = job_for(given, "xgrammar_parser")
    if not (job and has_only_xgrammars_keywords(schema_of(given))):
        return False
    with as_request_errors():
        try:
            answer = yield from trials.answer_to(job, GRAMMAR_SECONDS, SOURCE)
        except TooCostly:
            if given.structural_tag is None:
                return False  # Another backend may serve it.
            raise
    return answer.error is None
