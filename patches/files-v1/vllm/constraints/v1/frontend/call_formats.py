# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The format of a request's tool calls, for the backend `exact`.

It is the parser's own tag. But it also has the schemas of tools that are not strict,
and closes the gaps by which a parser could get other text.
"""

import re
from collections.abc import Iterator
from typing import Any

from openai.types.responses import FunctionTool

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionToolsParam
from vllm.grammars.tags.parts import BEST_EFFORT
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


def format_of_calls(
    request: Any, parser: ToolParser, level: ToolStrictLevel, has_answer: bool
) -> Format | None:
    """The format of the request's calls, or None if the parser has none for it.

    `has_answer` says that the model may give a formatted answer in their place.
    """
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
    markup = markup_in(calls)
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


def has_strict_tool(request: Any, level: ToolStrictLevel) -> bool:
    """Whether a call must follow its tool's schema even under "auto"."""
    functions = filter(None, map(_function_of, request.tools or ()))
    return any(f.strict or level >= ToolStrictLevel.PARAMETER for f in functions)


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


def _formats_in(given: Format) -> Iterator[Format]:
    """The format, and all within it."""
    yield given
    inner = [*given.get("elements", ()), *given.get("tags", ()), given.get("content")]
    for each in filter(None, inner):
        yield from _formats_in(each)


def markup_in(calls: Format) -> list[str]:
    """The elements in the calls' fixed text. In a string, they mislead a parser."""
    texts: dict[str, None] = {}
    for each in _formats_in(calls):
        for given in filter(None, map(each.get, ("begin", "end", "value"))):
            texts |= dict.fromkeys(given if isinstance(given, list) else [str(given)])
    return list(dict.fromkeys(_MARKUP.findall("\n".join(texts))))
