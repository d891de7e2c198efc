# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Checks that a request's value is plain data, and writes it as JSON."""

import json
import math

from vllm.constraints.errors import LogitsSpecError
from vllm.limits.settings import is_nested_too_deeply, nesting_refusal


def to_json(value: object) -> str:
    """Compact JSON. Raises `LogitsSpecError` for what a transport would change."""
    if is_nested_too_deeply(value):
        raise LogitsSpecError(nesting_refusal("a value in args"))
    _check_plain(value)
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    try:
        text.encode()
    except UnicodeEncodeError:
        raise LogitsSpecError("a string in args is not valid Unicode") from None
    return text


def _check_plain(value: object) -> None:
    if isinstance(value, dict | list | tuple):
        if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
            raise LogitsSpecError("the keys of a dict in args must be strings")
        for item in value.values() if isinstance(value, dict) else value:
            _check_plain(item)
    elif isinstance(value, int):
        if not -(2**63) <= value < 2**64:
            raise LogitsSpecError("an integer in args does not fit 64 bits")
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise LogitsSpecError(f"numbers in args must be finite, got {value}")
    elif not (value is None or isinstance(value, str)):
        kind = type(value).__name__
        # Ray Data turns a dict's lists into arrays, and merges the rows' keys.
        hint = ". In Ray Data, pass LogitsSpec objects" if kind == "ndarray" else ""
        raise LogitsSpecError(
            "args must be plain data (dict, list, str, int, float, bool, None), "
            f"got {kind}{hint}"
        )
