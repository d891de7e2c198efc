# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The numbers that a sampler's argument may be."""

import math
from dataclasses import dataclass

from vllm.constraints.errors import LogitsSpecError

LONGEST = 1 << 30
"""More tokens than any sequence has."""


@dataclass(frozen=True)
class Range:
    least: float = -math.inf
    most: float = math.inf
    is_whole: bool = False

    def check(self, name: str, value: object) -> float:
        """The value. Raises `LogitsSpecError`, with the range, if it lies outside."""
        if (
            isinstance(value, int | float)
            and not isinstance(value, bool)
            and self.least <= value <= self.most
            and abs(value) < 1e308
            and not (self.is_whole and value % 1)
        ):
            return int(value) if self.is_whole else value
        raise LogitsSpecError(f"{name} must be {self}, got {value!r:.40}")

    def __str__(self) -> str:
        kind = "an integer" if self.is_whole else "a number"
        if self.most < math.inf:
            return f"{kind} from {self.least:g} to {self.most:g}"
        return f"{kind} of at least {self.least:g}" if self.least > -math.inf else kind
