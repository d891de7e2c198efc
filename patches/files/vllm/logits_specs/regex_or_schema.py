# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The base class of the processors that use third-party libraries."""

from typing import Any

from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.vocabulary import Vocabulary
from vllm.grammars.constraint import Kind

from .constrained import Compiled, Constrained


class RegexOrSchema(Constrained[Compiled]):
    """A library's processor, whose spec gives either `regex` or `json_schema`."""

    library: str

    def __init__(
        self,
        vocabulary: Vocabulary,
        /,
        regex: str | None = None,
        json_schema: dict[str, Any] | str | None = None,
        enable_in_reasoning: bool | None = None,
    ) -> None:
        if (regex is None) == (json_schema is None):
            raise LogitsSpecError("give exactly one of regex and json_schema")
        kind: Kind = "json_schema" if regex is None else "regex"
        value = json_schema if regex is None else regex
        super().__init__(vocabulary, self.library, kind, value, enable_in_reasoning)
