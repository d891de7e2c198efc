# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The body fields with which clients of llama.cpp ask for samplers, as specs."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from vllm.constraints.errors import LogitsSpecError

from .builtins.dry import Dry, check_breakers
from .builtins.truncation import TopNSigma, Typical, Xtc
from .guided import with_spec
from .ranges import Range


class _Field(NamedTuple):
    argument: str
    check: Callable[[str, object], Any]
    is_off: Callable[[Any], bool] = lambda value: False


def _number(kind: Any, argument: str, *is_off: Callable[[Any], bool]) -> _Field:
    return _Field(argument, kind.RANGES[argument].check, *is_off)


def _is_zero(value: float) -> bool:
    return value == 0


def _breakers(name: str, value: object) -> list[str]:
    """The list, which some clients send as JSON text, with or without brackets."""
    if isinstance(value, str):
        text = value if value.lstrip().startswith("[") else f"[{value}]"
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
    return list(check_breakers(name, value))


_SAMPLERS = {
    "no_repeat_ngram": {
        "no_repeat_ngram_size": _Field("size", Range(0, is_whole=True).check, _is_zero),
    },
    "dry": {
        "dry_multiplier": _number(Dry, "multiplier", _is_zero),
        "dry_penalty_last_n": _number(Dry, "window", _is_zero),
        "dry_base": _number(Dry, "base"),
        "dry_allowed_length": _number(Dry, "allowed_length"),
        "dry_sequence_breakers": _Field("sequence_breakers", _breakers),
    },
    "top_n_sigma": {"top_n_sigma": _number(TopNSigma, "n", lambda n: n <= 0)},
    "typical": {"typical_p": _number(Typical, "p", lambda p: p >= 1)},
    "xtc": {
        "xtc_probability": _number(Xtc, "probability", _is_zero),
        "xtc_threshold": _number(Xtc, "threshold", lambda threshold: threshold > 0.5),
    },
}
"""In llama.cpp's order. Without its first field a sampler is off."""
_FIELDS = frozenset(field for fields in _SAMPLERS.values() for field in fields)


def with_sampler_specs(body: dict[str, Any]) -> dict[str, Any]:
    """The body with a spec for each sampler that its fields turn on, and without those.

    Raises `LogitsSpecError` for a value out of range, unless its sampler is off.
    """
    if _FIELDS.isdisjoint(body):
        return body
    rest = {name: value for name, value in body.items() if name not in _FIELDS}
    for name, fields in _SAMPLERS.items():
        if not (args := _arguments(body, fields)):
            continue
        if body.get("use_beam_search") is True:
            raise LogitsSpecError(
                f"{next(iter(fields))} is not supported with beam search. Remove one."
            )
        if name == "no_repeat_ngram":
            args["include_prompt"] = True  # As in transformers.
        rest = with_spec(rest, {"name": name, "args": args})
    return rest


def _arguments(body: dict[str, Any], fields: dict[str, _Field]) -> dict[str, Any]:
    """A sampler's arguments, or none if it is off."""
    given = {name: body[name] for name in fields if body.get(name) not in (None, "")}
    if next(iter(fields)) not in given or any(
        _turns_off(fields[name], value) for name, value in given.items()
    ):
        return {}
    return {
        field.argument: field.check(name, body[name])
        for name, field in fields.items()
        if body.get(name) is not None
    }


def _turns_off(field: _Field, value: Any) -> bool:
    """Whether it is an "off" value in any spelling, such as `"0"` or `false`."""
    try:
        return field.is_off(float(value))
    except (TypeError, ValueError, OverflowError):
        return False
