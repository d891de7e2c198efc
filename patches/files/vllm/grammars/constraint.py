# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A language that the output must be in, before it is compiled."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

Kind = Literal["regex", "json_schema", "grammar", "choice", "structural_tag"]


@dataclass(frozen=True)
class Constraint:
    library: str
    """The module of `libraries` that compiles it."""
    kind: Kind
    text: str
    """The pattern or the grammar; for the other kinds, their JSON."""
    declared_keys_only: bool = False
    whitespace_pattern: str | None = None
    is_standard: bool = False
    """Whether it came in a standard field, such as `response_format`. Then the model
    chooses the layout of its JSON, and what is open to reading is read as on stock.
    """

    def __post_init__(self) -> None:
        if self.kind in ("grammar", "json_schema", "structural_tag"):  # From a file.
            object.__setattr__(self, "text", self.text.removeprefix("\ufeff"))

    @property
    def has_any_layout(self) -> bool:
        """Whether it is JSON whose whitespace the model chooses."""
        is_free = self.is_standard and self.whitespace_pattern is None
        return is_free and self.kind == "json_schema"

    @cached_property
    def key(self) -> bytes:
        """A short stand-in for the constraint, for caches."""
        options = (self.declared_keys_only, self.whitespace_pattern, self.is_standard)
        whole = f"{self.library} {self.kind} {options!r} {self.text}"
        return hashlib.sha256(whole.encode(errors="surrogatepass")).digest()
