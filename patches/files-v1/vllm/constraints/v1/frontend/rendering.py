# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Checks a request's own constraint before a tool parser adds to it."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TYPE_CHECKING, Any

from vllm.config import ModelConfig
from vllm.constraints.trials.lanes import TooCostly, Trials
from vllm.constraints.trials.upstream_grammars import GrammarCompiler
from vllm.constraints.v1.frontend.grammar_checks import (
    as_request_errors,
    check_schema_nesting,
)
from vllm.constraints.v1.frontend.grammar_jobs import (
    has_only_xgrammars_keywords,
    job_for,
)
from vllm.constraints.v1.frontend.xgrammar_parsing import xgrammar_verdict
from vllm.constraints.waiting import Check, run_check_async
from vllm.exceptions import RetryableRequestError, VLLMValidationError
from vllm.limits.settings import GRAMMAR_SECONDS
from vllm.sampling_params import StructuredOutputsParams

if TYPE_CHECKING:
    from vllm.renderers.online_renderer import OnlineRenderer

_THREADS = ThreadPoolExecutor(16, thread_name_prefix="constraint_checks")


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
    check = _parses(given, renderer.model_config)
    xgrammar_verdict.set(await run_check_async(check, _THREADS, RetryableRequestError))
    if given.structural_tag is not None and not xgrammar_verdict.get():
        is_own = given is request.structured_outputs
        name = "structured_outputs" if is_own else "response_format"
        raise VLLMValidationError(
            f"Invalid {name} structural_tag specification.", parameter=name
        )


def _parses(given: StructuredOutputsParams, config: ModelConfig) -> Check[bool]:
    check_schema_nesting(given)
    if not has_only_xgrammars_keywords(given) or not (
        job := job_for(given, "xgrammar")
    ):
        return False
    job = dataclasses.replace(job, library="xgrammar_parser")
    trials = _parser_trials(str(config.served_model_name))
    with as_request_errors():
        try:
            answer = yield from trials.answer_to(job, GRAMMAR_SECONDS)
        except TooCostly:
            if given.structural_tag is None:
                return False  # Another backend may serve it.
            raise
    return answer.error is None


@cache
def _parser_trials(model_name: str) -> Trials:
    """Apart from an engine's own, as a server may only render."""
    return Trials(GrammarCompiler, model_name, "structured_outputs")
