# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Lets the model call a tool in place of the answer that a constraint spec asks for."""

from typing import TYPE_CHECKING, Any

from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.v1.frontend.tool_tags import add_exact_tag
from vllm.grammars.constraint import Constraint
from vllm.grammars.token_names import mentions
from vllm.logits_specs import LogitsSpec
from vllm.logits_specs.builtins.guidance import BUILTINS, Guidance
from vllm.sampling_params import StructuredOutputsParams

if TYPE_CHECKING:
    from vllm.parser.abstract_parser import Parser


def constrain_calls(
    request: Any, own: StructuredOutputsParams | None, parser: "Parser"
) -> None:
    """`add_exact_tag`, which may take the place of a request's only constraint spec."""
    specs = getattr(request, "logits_processors", None) or []
    constraints = [spec for spec in specs if spec.name in BUILTINS]
    only = _constraint(constraints[0]) if len(constraints) == 1 else None
    if only and (reasoner := parser.reasoning_parser):
        end = reasoner.reasoning_end_str or ""
        ids = [reasoner.vocab[end]] if end in reasoner.vocab else []
        only = None if mentions(only, end, ids) else only  # It covers the reasoning.
    assert parser.tool_parser is not None
    if add_exact_tag(request, own, parser.tool_parser, parser.tool_strict_level, only):
        request.logits_processors = [s for s in specs if s.name not in BUILTINS] or None


def _constraint(spec: LogitsSpec) -> Constraint | None:
    """None if it is to hold during reasoning, or is wrong, which admission reports."""
    try:
        made = BUILTINS[spec.name].factory(None, **spec.args)
    except (LogitsSpecError, TypeError):
        return None
    assert isinstance(made, Guidance)
    return None if made.enable_in_reasoning else made.constraint
