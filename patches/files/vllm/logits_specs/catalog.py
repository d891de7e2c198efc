# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The body of `GET /v1/logits_processors`."""

import inspect
from typing import Any

from .registry import Registry, supplied

_ANY_NUMBER = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def catalog(registry: Registry) -> dict[str, Any]:
    """Each name that a request may use, with its arguments.

    Defaults are left out, as an operator's factory may have a secret among them.
    """
    entries = []
    for name, factory in registry.factories.items():
        parameters = inspect.signature(factory).parameters.values()
        arguments = [
            {
                "name": each.name,
                "type": _type_of(each),
                "required": each.default is each.empty and each.name != "seed",
            }
            for each in parameters
            if each.name not in supplied(factory) and each.kind not in _ANY_NUMBER
        ]
        entries.append({"name": name, "arguments": arguments})
    return {"object": "list", "data": entries}


def _type_of(parameter: inspect.Parameter) -> str | None:
    """The annotation as Python spells it, or None if there is none."""
    annotation = parameter.annotation
    if annotation is parameter.empty:
        return None
    if isinstance(annotation, str):
        return annotation
    return inspect.formatannotation(annotation)
