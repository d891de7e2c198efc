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

    def build(
        self, constraint: Constraint
    ) -> tuple["RegexParser | dict[str, Any]", int]:
        """A regex's parser, or the checked schema itself; and its size.

        A schema's parser has state of its own, so sequences cannot share one.
        """
        from lmformatenforcer import JsonSchemaParser, RegexParser

        size = 64 * len(constraint.text)
        if constraint.kind != "regex":
            JsonSchemaParser(schema := json.loads(constraint.text))
            return schema, size
        parser = RegexParser(constraint.text)
        # Each state comes to hold the characters that it allows, as a string.
        machine = parser.context.pattern
        characters = self._num_characters + len(machine.alphabet)
        size += sum(4 * characters + 64 * len(to) for to in machine.map.values())
        return parser, size

    @cached_property
    def _num_characters(self) -> int:
        return len(set(b"\xff".join(self.table.texts).decode(errors="ignore")))


LIBRARY = Enforcer
