# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Compiles a regex or a schema for lm-format-enforcer."""

import json
from functools import cached_property
from typing import TYPE_CHECKING, Any

from vllm.grammars.constraint import Constraint

from .third_party import ThirdPartyLibrary

if TYPE_CHECKING:
    from lmformatenforcer import RegexParser


class Enforcer(ThirdPartyLibrary):
    def prepare(self) -> None:
        import lmformatenforcer  # noqa: F401

    def build(self, constraint: Constraint) -> "RegexParser | dict[str, Any]":
        """A regex's parser, or the checked schema itself.

        A schema's parser has state of its own, so sequences cannot share one.
        """
        from lmformatenforcer import JsonSchemaParser, RegexParser

        if constraint.kind == "regex":
            return RegexParser(constraint.text)
        schema: dict[str, Any] = json.loads(constraint.text)
        JsonSchemaParser(schema)
        return schema

    def size_of(
        self, compiled: "RegexParser | dict[str, Any]", constraint: Constraint
    ) -> int:
        size = 64 * len(constraint.text)
        if isinstance(compiled, dict):
            return size
        # Each state comes to hold the characters that it allows, as a string.
        machine = compiled.context.pattern
        characters = self._num_characters + len(machine.alphabet)
        return size + sum(4 * characters + 64 * len(to) for to in machine.map.values())

    @cached_property
    def _num_characters(self) -> int:
        return len(set(b"\xff".join(self.table.texts).decode(errors="ignore")))


LIBRARY = Enforcer
