# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Validates a finished answer against its schemas, with `jsonschema`.

That runs as a trial, since a pattern or a nest of choices can make it take for ever.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

from vllm.grammars.constraint import Constraint, Kind
from vllm.grammars.schema.formats import FORMATS
from vllm.grammars.tags.values import find_fault

from ...errors import shorten
from . import Library


class AnswerJob(NamedTuple):
    schema: str
    """Or for the kind "structural_tag", the tag."""
    texts: tuple[str, ...]
    """The answer. If its stop token has text, it is there without and with that."""
    kind: Kind = "json_schema"
    library: str = "validator"

    @property
    def key(self) -> bytes:
        return hashlib.sha256(ascii(self).encode()).digest()


class Validator(Library):
    def prepare(self) -> None:
        import jsonschema  # noqa: F401

    def try_out(self, job: AnswerJob) -> bytes:
        """What is wrong with the answer, or nothing."""
        if job.kind == "structural_tag":
            tag, names = Constraint("tags", job.kind, job.schema), self.table.named_ids
            faults = [find_fault(tag, names, text, _fault) for text in job.texts]
            return max(faults).encode(errors="replace")
        for text in job.texts:
            # The request's own stop token may have cut it off.
            if len(job.texts) == 1 or _is_json(text):
                return _fault(job.schema, text).encode(errors="replace")
        return b""


def _is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False)
    except ValueError:
        return False
    return True


def _fault(schema_text: str, text: str) -> str:
    """What is wrong with this JSON, or nothing."""
    from jsonschema import FormatChecker, validators
    from referencing import Registry

    try:
        value = _parse(text, _with_no_key_twice)
    except ValueError as e:
        return f"it is not sound JSON: {e}"
    schema, draft = _parse(schema_text, dict), validators.Draft202012Validator
    if isinstance(schema, dict) and isinstance(schema.get("$schema"), str):
        draft = validators.validator_for(schema, default=draft)
        del schema["$schema"]  # Or a `$ref` to the root would lose `keywords`.
    keywords = {k: partial(_errors, k, f) for k, f in draft.VALIDATORS.items()}
    formats = FormatChecker()
    for name in FORMATS.keys() - formats.checkers:  # They need other packages.
        formats.checks(name, ValueError)(partial(_may_have_format, name))
    # With no registry of its own, it would download the target of a `$ref`.
    validator = validators.extend(draft, keywords)(
        schema, registry=Registry(), format_checker=formats
    )
    if not (error := next(validator.iter_errors(value), None)):
        return ""
    fault = f"{error.json_path} fails {error.validator or 'a schema of false'}"
    return f"{fault}: {shorten(error.message)}"


def _errors(
    keyword: str, check: Any, validator: Any, wanted: Any, value: Any, part: Any
) -> Iterator[Any]:
    """The keyword's errors. One that cannot be read has none, as on stock."""
    if not (keyword == "type" and value is None and part.get("nullable") is True):
        with suppress(Exception):
            yield from check(validator, wanted, value, part) or ()


def _may_have_format(name: str, value: object) -> bool:
    """Whether any validator might accept it. Raises `ValueError` for a wrong day."""
    if not isinstance(value, str):
        return True
    if name == "date-time":
        date.fromisoformat(value[:10])
    return bool(re.fullmatch(FORMATS[name].pattern(is_wide=True), value))


def _with_no_key_twice(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r:.100} comes twice")
    return dict(pairs)


def _parse(text: str, as_object: Callable[[Any], Any]) -> Any:
    """The JSON with exact fractions, as with floats 0.07 is no multiple of 0.01."""

    def number(digits: str) -> int | Decimal:
        value = Decimal(digits)
        return int(value) if value == value.to_integral_value() else value

    return json.loads(text, parse_float=number, object_pairs_hook=as_object)


LIBRARY = Validator
