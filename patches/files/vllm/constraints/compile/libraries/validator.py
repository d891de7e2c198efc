# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Validates a finished answer against its schema, with `jsonschema`.

That runs as a trial, since a pattern or a nest of choices can make it take for ever.
"""

import hashlib
import json
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from ...errors import shorten
from . import Library


class AnswerJob(NamedTuple):
    schema: str
    text: bytes
    library: str = "validator"
    kind: str = "schema"

    @property
    def key(self) -> bytes:
        return hashlib.sha256(ascii(self).encode()).digest()


class Validator(Library):
    def prepare(self) -> None:
        import jsonschema  # noqa: F401

    def try_out(self, job: AnswerJob) -> bytes:
        """What is wrong with the answer, or nothing. Raises for a broken schema."""
        from jsonschema import Draft202012Validator, exceptions, validators
        from referencing import Registry

        try:
            value = _parse(job.text.decode(errors="replace"))
        except ValueError as e:
            return f"it is not JSON: {e}".encode()
        schema = _parse(job.schema)
        draft = validators.validator_for(schema, default=Draft202012Validator)
        check_type = draft.VALIDATORS["type"]

        def or_null(this: Any, kind: Any, value: Any, part: Any) -> Iterator[Any]:
            if not (value is None and part.get("nullable") is True):
                yield from check_type(this, kind, value, part)

        # With no registry of its own, it would download the target of a `$ref`.
        validator = validators.extend(draft, {"type": or_null})(
            schema, registry=Registry(), format_checker=draft.FORMAT_CHECKER
        )
        if not (error := exceptions.best_match(validator.iter_errors(value))):
            return b""
        fault = f"{error.json_path} fails {error.validator or 'a schema of false'}"
        return f"{fault}: {shorten(error.message)}".encode(errors="replace")


def _parse(text: str) -> Any:
    """The JSON with exact fractions, as with floats 0.07 is no multiple of 0.01."""

    def number(digits: str) -> int | Decimal:
        value = Decimal(digits)
        return int(value) if value == value.to_integral_value() else value

    return json.loads(text, parse_float=number)


LIBRARY = Validator
