# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Lets the model call a tool in place of the answer that a constraint spec asks for."""

from typing import Any

from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.v1.frontend.tool_tags import add_exact_tag
from vllm.grammars.constraint import Constraint
from vllm.logits_specs import LogitsSpec
from vllm.logits_specs.builtins.guidance import BUILTINS, Guidance
from vllm.sampling_params import StructuredOutputsParams
from vllm.tool_parsers.abstract_tool_parser import ToolParser
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel


def constrain_calls(
    request: Any,
    own: StructuredOutputsParams | None,
    parser: ToolParser,
    level: ToolStrictLevel | None,
) -> None:
    """`add_exact_tag`, which may take the place of a request's only constraint spec."""
    specs = getattr(request, "logits_processors", None) or []
    constraints = [spec for spec in specs if spec.name in BUILTINS]
    only = _constraint(constraints[0]) if len(constraints) == 1 else None
    if add_exact_tag(request, own, parser, level, only):
        request.logits_processors = [s for s in specs if s.name not in BUILTINS] or None


def _constraint(spec: LogitsSpec) -> Constraint | None:
    """None if it is to hold during reasoning, or is wrong, which admission reports."""
    try:
        made = BUILTINS[spec.name].factory(None, **spec.args)
    except (LogitsSpecError, TypeError):
        return None
    assert isinstance(made, Guidance)
    return None if made.enable_in_reasoning else made.constraint
