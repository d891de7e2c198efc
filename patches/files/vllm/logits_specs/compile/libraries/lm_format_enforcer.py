# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Compiles a regex or a schema for lm-format-enforcer."""

import json
from typing import TYPE_CHECKING, Any

from ..constraint import Constraint
from .third_party import ThirdPartyLibrary

if TYPE_CHECKING:
    from lmformatenforcer import RegexParser


class Enforcer(ThirdPartyLibrary):
    def prepare(self) -> None:
        import lmformatenforcer  # noqa: F401

    def build(self, constraint: Constraint) -> "RegexParser | dict[str, Any]":
        """A regex's parser, or a checked schema, whose parser has state of its own."""
        from lmformatenforcer import JsonSchemaParser, RegexParser

        if constraint.kind == "regex":
            return RegexParser(constraint.text)
        schema: dict[str, Any] = json.loads(constraint.text)
        JsonSchemaParser(schema)
        return schema


LIBRARY = Enforcer
