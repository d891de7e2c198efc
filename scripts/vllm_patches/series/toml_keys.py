"""Reads the keys of a TOML table, each as the kind that it must be."""

from collections.abc import Collection
from typing import Any, TypeVar

T = TypeVar("T")

_KINDS = {
    str: "a quoted string",
    int: "a whole number",
    bool: "true or false",
    dict: "a table",
    list: "a list",
}


class BadValue(ValueError):
    """What is wrong in a table. `near` is the key or the value that it is about."""

    def __init__(self, message: str, near: str) -> None:
        super().__init__(message)
        self.near = near


def only(table: dict[str, Any], known: Collection[str]) -> None:
    """Raise `BadValue` for the first key that is not known."""
    for key in table:
        if key not in known:
            raise BadValue(f"unknown key {key!r}", key)


def field(table: dict[str, Any], key: str, kind: type[T]) -> T:
    """The key's value. Raises `BadValue` if it is missing or of another kind."""
    if type(table.get(key)) is not kind:
        raise BadValue(f"{key} must be given, as {_KINDS[kind]}", key)
    return table[key]


def strings(table: dict[str, Any], key: str) -> tuple[str, ...]:
    """A list of strings, without repeats."""
    values = field(table, key, list)
    if not all(isinstance(value, str) for value in values):
        raise BadValue(f"{key} must list quoted strings", key)
    return tuple(dict.fromkeys(values))


def revision(table: dict[str, Any]) -> int:
    """The key `revision`, which counts from 1."""
    if (number := field(table, "revision", int)) < 1:
        raise BadValue("revision must be 1 or more", "revision")
    return number
