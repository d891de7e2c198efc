"""How a model writes a tool call, and what to make of the parser's reading of it."""

import json
from collections.abc import Callable
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker, validators
from referencing import Registry

NAME = "act"


def _hermes(arguments: dict[str, Any]) -> str:
    call = json.dumps({"name": NAME, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def _qwen3_coder(arguments: dict[str, Any]) -> str:
    """The template writes a value that is no list or dict as Python does: `True`."""
    members = ""
    for key, value in arguments.items():
        is_json = isinstance(value, dict | list)
        text = json.dumps(value, ensure_ascii=False) if is_json else str(value)
        members += f"<parameter={key}>\n{text}\n</parameter>\n"
    return f"<tool_call>\n<function={NAME}>\n{members}</function>\n</tool_call>"


WRITERS: dict[str, Callable[[dict[str, Any]], str]] = {
    "hermes": _hermes,
    "qwen3_coder": _qwen3_coder,
}
"""For each parser, the text of a call as its models' chat template writes it."""


def verdict_on_parsed(schema: Any, test: dict[str, Any], returned: list[str]) -> str:
    """The verdict on a call that was generated, given the arguments that come back.

    An invalid instance that comes back valid is "coerced", and a valid one that comes
    back invalid is "garbled". Any other is "allowed".
    """
    try:
        (arguments,) = map(json.loads, returned)
    except ValueError:
        return "garbled"
    if json.dumps(arguments, sort_keys=True) == json.dumps(
        test["data"], sort_keys=True
    ):
        return "allowed"
    # The corpus knows better than this validator, which lacks some formats.
    before, after = (_faults(schema, each) for each in (test["data"], arguments))
    if test["valid"]:
        return "allowed" if after <= before else "garbled"
    return "coerced" if before and not after else "allowed"


def _faults(schema: Any, data: Any) -> set[str]:
    draft = validators.validator_for(schema, default=Draft202012Validator)
    # With no registry of its own, it would download the target of a `$ref`.
    validator = draft(schema, registry=Registry(), format_checker=FormatChecker())
    try:
        return {f"{e.json_path} {e.validator}" for e in validator.iter_errors(data)}
    except Exception:  # Such as a pattern that Python cannot read.
        return {json.dumps(data)}
