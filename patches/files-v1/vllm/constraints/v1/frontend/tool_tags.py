# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Gives a request with tools the tag that the backend `exact` is to serve.

Upstream's own tag stays beside it, for the other backends.
"""

import hashlib
import json
import weakref
from dataclasses import asdict, replace
from typing import Any

from cachetools import LRUCache

from vllm.config import StructuredOutputsConfig
from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.v1.frontend.call_formats import Format, format_of_calls, markup_in
from vllm.constraints.v1.standard_fields import constraint_of
from vllm.grammars.constraint import Constraint
from vllm.grammars.tags.reader import format_of
from vllm.sampling_params import StructuredOutputsParams
from vllm.tool_parsers.abstract_tool_parser import ToolParser
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel

_recent: LRUCache[object, str] = LRUCache(32 << 20, lambda text: len(text) + (16 << 10))


def add_exact_tag(
    request: Any,
    own: StructuredOutputsParams | None,
    parser: ToolParser,
    level: ToolStrictLevel | None,
    spec: Constraint | None = None,
) -> bool:
    """Set the request's `exact_tag`, if its calls or its answer are constrained.

    Call it after upstream has made its tag. `own` is the request's constraint from
    before that. The result says whether the tag now stands for the `spec` too.
    """
    stock, is_auto = request.extract_structured_outputs(), request.tool_choice == "auto"
    if not (request.tools and parser.structural_tag_model):
        return False
    if own is not None or not is_auto or parser.structural_tag_model == "harmony":
        spec = None
    has_stock_tag = stock is not None and stock != own
    has_answer = is_auto and (own or spec) is not None
    if not (has_stock_tag or has_answer):
        return False
    if own and own.exact_tag:  # The Responses route renders a request for each turn.
        _set_constraint(request, replace(stock, exact_tag=own.exact_tag))
        return False
    level = parser.default_tool_strict_level if level is None else level
    if not (calls := _remembered_calls(request, parser, level, has_answer)):
        return False
    if spec and any(text in spec.text for text in markup_in(json.loads(calls))):
        return False  # It spells out the calls that it allows.
    if has_answer:
        try:
            answer = json.dumps(_answer(own or spec))
        except (LogitsSpecError, ValueError, LookupError, TypeError):
            return False  # Admission says what is wrong with it.
        calls = f'{{"type": "or", "elements": [{calls}, {answer}]}}'
    tag = f'{{"type": "structural_tag", "format": {calls}}}'
    if spec:
        stock = StructuredOutputsParams(structural_tag=tag)
    _set_constraint(request, replace(stock, exact_tag=tag))
    return spec is not None


def _set_constraint(request: Any, given: StructuredOutputsParams) -> None:
    if getattr(request, "text", None) and request.text.format:
        request._parser_structured_outputs = given  # The response repeats that format.
    else:
        request.structured_outputs = given


def _remembered_calls(
    request: Any, parser: ToolParser, level: ToolStrictLevel, has_answer: bool
) -> str:
    """`format_of_calls` as JSON, or no text. Agents repeat their tools each turn."""
    given = request.tools, request.tool_choice, request.parallel_tool_calls
    text = ascii((given, level, has_answer)).encode()
    tokenizer = weakref.ref(parser.model_tokenizer)  # An adapter's may go.
    key = type(parser), tokenizer, hashlib.sha256(text).digest()
    if (known := _recent.get(key)) is None:
        calls = format_of_calls(request, parser, level, has_answer)
        known = json.dumps(calls) if calls else ""
        if len(known) < _recent.maxsize // 2:
            _recent[key] = known
    return known


def _answer(given: StructuredOutputsParams | Constraint | None) -> Format:
    """The format of the answer that the model may give in place of calls."""
    if isinstance(given, StructuredOutputsParams):
        if given.structural_tag is not None:
            found: Format = format_of(json.loads(given.structural_tag))
            return found
        given = constraint_of(given, StructuredOutputsConfig())
    assert given is not None
    return {"type": "constraint"} | asdict(given)
