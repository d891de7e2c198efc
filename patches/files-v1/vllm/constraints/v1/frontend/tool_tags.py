# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Gives a request with tools the tag that the backend `exact` is to serve.

Upstream's own tag stays beside it, for the other backends. Ours also has the schemas of
tools that are not strict, and closes the gaps by which a parser could get other text.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from cachetools import LRUCache
from openai.types.responses import FunctionTool

from vllm.config import StructuredOutputsConfig
from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.v1.standard_fields import constraint_of
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionToolsParam
from vllm.grammars.constraint import Constraint
from vllm.grammars.tags.parts import BEST_EFFORT
from vllm.grammars.tags.reader import format_of
from vllm.sampling_params import StructuredOutputsParams
from vllm.tool_parsers.abstract_tool_parser import ToolParser
from vllm.tool_parsers.structural_tag_registry import (
    get_structural_tag_tools,
    limit_to_single_tool_call,
)
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel

Format = dict[str, Any]

_MARKUP = re.compile(r"<[^<>\s=\"]{1,100}>")
_QWEN_CALL, _QWEN_FUNCTION = "<tool_call>\n", "<function="
_SCALARS = ("integer", "number", "boolean", "null")
_NOT_SHALLOW = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}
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
    if spec and any(text in spec.text for text in _markup_in(json.loads(calls))):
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
    """`_calls` as JSON, or an empty text. Agents send the same tools for each turn."""
    given = request.tools, request.tool_choice, request.parallel_tool_calls
    text = ascii((given, level, has_answer)).encode()
    key = type(parser), id(parser.model_tokenizer), hashlib.sha256(text).digest()
    if (known := _recent.get(key)) is None:
        calls = _calls(request, parser, level, has_answer)
        known = json.dumps(calls) if calls else ""
        if len(known) < _recent.maxsize // 2:
            _recent[key] = known
    return known


def _calls(
    request: Any, parser: ToolParser, level: ToolStrictLevel, has_answer: bool
) -> Format | None:
    """The format of the request's calls, or None if the parser has none for it."""
    model, choice = parser.structural_tag_model, request.tool_choice
    assert model is not None
    if not (tools := get_structural_tag_tools(model, request.tools, choice)):
        return None
    if choice != "auto" and level < ToolStrictLevel.PARAMETER:
        tools = [_following_its_schema(tool, model) for tool in tools]
    changes = {"tools": tools, "tool_choice": "required" if has_answer else choice}
    tag = parser.get_structural_tag(
        request.model_copy(update=changes),
        strict_level=max(level, ToolStrictLevel.FUNCTION),
    )
    if tag is None:
        return None
    if request.parallel_tool_calls is False:
        limit_to_single_tool_call(tag)
    calls: Format = tag.format.model_dump()
    if model in ("kimi_k3", "hy_v4"):
        _put_schemas_in(calls, model, tools, level)
    markup = _markup_in(calls)
    for each in reversed(list(_formats_in(calls))):
        if each["type"] == "json_schema" and each["style"] == "json":
            each["excludes"] = markup
        elif each.get("triggers") == [_QWEN_CALL + _QWEN_FUNCTION]:
            _trigger_on_the_function(each)
        elif model == "kimi_k3" and has_answer and each.get("begin") == "":
            each["content"] = _any_text_of("")  # Or prose could replace the answer.
        elif model == "llama" and each.get("at_least_one"):
            _part_by_semicolons(each)
        elif str(each.get("end")).startswith("\n</function>"):
            # The arguments bring that line end. A call without any has only one.
            each["end"] = each["end"].removeprefix("\n")
    return calls


def _function_of(tool: Any) -> Any:
    """What has the tool's name, `parameters` and `strict`, or None."""
    if isinstance(tool, ChatCompletionToolsParam):
        return tool.function
    return tool if isinstance(tool, FunctionTool) else None


def _following_its_schema(tool: Any, model: str) -> Any:
    """The tool, or if it does not say whether it is strict, a copy that tries to be."""
    if (function := _function_of(tool)) is None or function.strict is not None:
        return tool
    given = function.parameters or {"type": "object"}
    if given.get("type", "object") != "object":  # Arguments are an object all the same.
        return tool
    parameters = given | {BEST_EFFORT: _shallow(given) if model == "glm_4_7" else {}}
    strict = function.model_copy(update={"strict": True, "parameters": parameters})
    return strict if function is tool else tool.model_copy(update={"function": strict})


def _shallow(parameters: dict[str, Any]) -> dict[str, Any]:
    """What upstream's tag for GLM holds a loose tool to: keys, enums and scalars."""
    properties = parameters.get("properties")
    is_open = parameters.get("additionalProperties") is True
    if is_open or parameters.keys() & _NOT_SHALLOW or not isinstance(properties, dict):
        return {}

    def value(schema: Any) -> dict[str, Any]:
        given = schema if isinstance(schema, dict) else {}
        if isinstance(given.get("enum"), list):
            return {"enum": given["enum"]}
        return {"type": given["type"]} if given.get("type") in _SCALARS else {}

    return {"properties": {key: value(each) for key, each in properties.items()}}


def _put_schemas_in(
    calls: Format, model: str, tools: Any, level: ToolStrictLevel
) -> None:
    """Replace the arguments in tags that say less than the tool's schema."""
    schemas = {
        function.name: function.parameters or True
        for function in filter(None, map(_function_of, tools))
        if function.strict or level >= ToolStrictLevel.PARAMETER
    }
    for each in list(_formats_in(calls)):
        begin = each.get("begin", "")
        if found := re.fullmatch(r'<\|open\|>call tool="(.*)" index="', begin):
            name = found[1].replace("&quot;", '"').replace("&amp;", "&")
            arguments = _schema(schemas.get(name, True), "kimi_k3_xml")
            each["content"]["elements"][-1] = arguments
        elif found := re.fullmatch(r"<tool_call(:[^\s>]+|)>(.*)", begin):
            suffix, name = found.groups()
            if name in schemas:
                each["content"] = _schema(schemas[name], f"hunyuan_xml{suffix}")


def _schema(schema: Any, style: str) -> Format:
    return {"type": "json_schema", "json_schema": schema, "style": style}


def _trigger_on_the_function(calls: Format) -> None:
    """Qwen's parser takes `<function=` for a call, whatever stands before it."""
    tags = [t | {"begin": t["begin"].removeprefix(_QWEN_CALL)} for t in calls["tags"]]
    later = calls | {"triggers": [_QWEN_FUNCTION], "tags": tags}
    elements = [later]
    if calls["at_least_one"]:
        elements.insert(0, _any_text_of(_QWEN_CALL))
    calls.clear()
    calls |= _sequence(elements)


def _part_by_semicolons(calls: Format) -> None:
    """Llama's parser finds no call at all if other text follows one."""
    elements = [one := {"type": "or", "elements": calls["tags"]}]
    if not calls["stop_after_first"]:
        more = [_any_text_of(";", "; ", ";\n", " ; "), one]
        elements.append({"type": "star", "content": _sequence(more)})
    calls.clear()
    calls |= _sequence([*elements, _any_text_of("", "\n")])


def _sequence(elements: list[Format]) -> Format:
    return {"type": "sequence", "elements": elements}


def _any_text_of(*texts: str) -> Format:
    options = [{"type": "const_string", "value": text} for text in texts]
    return {"type": "or", "elements": options}


def _answer(given: StructuredOutputsParams | Constraint | None) -> Format:
    """The format of the answer that the model may give in place of calls."""
    if isinstance(given, StructuredOutputsParams):
        if given.structural_tag is not None:
            found: Format = format_of(json.loads(given.structural_tag))
            return found
        given = constraint_of(given, StructuredOutputsConfig())
    assert given is not None
    return {"type": "constraint"} | asdict(given)


def _formats_in(given: Format) -> Iterator[Format]:
    """The format, and all within it."""
    yield given
    inner = [*given.get("elements", ()), *given.get("tags", ()), given.get("content")]
    for each in filter(None, inner):
        yield from _formats_in(each)


def _markup_in(calls: Format) -> list[str]:
    """The elements in the calls' fixed text. In a string, they mislead a parser."""
    texts: dict[str, None] = {}
    for each in _formats_in(calls):
        for given in filter(None, map(each.get, ("begin", "end", "value"))):
            texts |= dict.fromkeys(given if isinstance(given, list) else [str(given)])
    return list(dict.fromkeys(_MARKUP.findall("\n".join(texts))))
