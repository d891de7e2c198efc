# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The form of a spec, and the limits on a request's specs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.constraints.errors import LogitsSpecError

MAX_SPECS = 16
MAX_BYTES = 4 << 20
"""Of all specs of a request together, as compact JSON."""

EXAMPLE = '{"name": "ban_tokens", "args": {"ids": [0]}}'
_QUALNAME_KEYS = {"qualname", "args", "kwargs"}
POSITIONAL = "*"
"""The key in `args` of the old `qualname` form's positional arguments. With None, the
name came as a plain string, and may be the processor itself."""


@dataclass(frozen=True, eq=False)
class LogitsSpec:
    """A logits processor, by name and with its arguments as plain data."""

    name: str
    args: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """A pydantic model stands for its schema, without keys that it would drop."""
        model = self.args.get("schema") if isinstance(self.args, dict) else None
        if self.name == "json_schema" and hasattr(model, "model_json_schema"):
            args = {
                "declared_keys_only": True,
                **self.args,
                "schema": _schema_of(model),
            }
            object.__setattr__(self, "args", args)

    def to_dict(self) -> dict[str, Any]:
        """The spec in the form that a request's JSON has."""
        return {"name": self.name, "args": self.args}

    def __eq__(self, other: object) -> bool:
        if isinstance(other, LogitsSpec):
            other = other.to_dict()
        if not isinstance(other, Mapping):
            return NotImplemented
        return self.to_dict() == {"args": {}, **other}

    @classmethod
    def from_value(cls, value: object) -> "LogitsSpec":
        """The spec that a `LogitsSpec` or its dict form stands for, or an older form.

        Raises `LogitsSpecError` for anything else. The arguments are not examined.
        """
        if isinstance(value, LogitsSpec):
            value = value.to_dict()
        if isinstance(value, str):
            return cls(value, {POSITIONAL: None})
        if isinstance(value, Mapping) and "qualname" in value:
            return cls._from_qualname(value)
        if isinstance(value, Mapping) and value.keys() <= {"name", "args"}:
            name, args = value.get("name"), value.get("args")
            if isinstance(name, str) and (args is None or isinstance(args, dict)):
                return cls(name, args or {})
        found = f"keys {list(value)}" if isinstance(value, Mapping) else type(value)
        raise LogitsSpecError(
            f"expected a name and a dict of args, such as {EXAMPLE}; got {found}"
        )

    @classmethod
    def _from_qualname(cls, value: Mapping[Any, Any]) -> "LogitsSpec":
        name = value["qualname"]
        args, kwargs = value.get("args") or [], value.get("kwargs") or {}
        is_right = isinstance(args, list | tuple) and isinstance(kwargs, dict)
        if not (is_right and isinstance(name, str)) or value.keys() - _QUALNAME_KEYS:
            raise LogitsSpecError(
                "a qualname must be a string, with only a list of args and a dict of "
                "kwargs beside it"
            )
        return cls(name, {**kwargs, POSITIONAL: list(args)} if args else kwargs)


def _schema_of(model: Any) -> dict[str, Any]:
    if not isinstance(model, type):
        raise LogitsSpecError(
            "schema must be a pydantic model's class, not an instance"
        )
    try:
        return dict(model.model_json_schema())  # type: ignore[attr-defined]
    except Exception as e:
        raise LogitsSpecError(f"{model.__name__} has no JSON schema: {e}") from e


def spec_name(entry: object) -> str | None:
    """The name of an entry of `logits_processors`, or None if it is not a spec."""
    try:
        return LogitsSpec.from_value(entry).name
    except LogitsSpecError:
        return None


class ProcessorLabel(NamedTuple):
    """Which of a request's processors a message is about."""

    position: int
    name: str | None

    def __str__(self) -> str:
        """As messages name it, such as `logits_processors[0] (ban_tokens)`."""
        name = f" ({self.name:.100})" if self.name else ""
        return f"logits_processors[{self.position}]{name}"
