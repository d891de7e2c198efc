# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What one request may cost. An operator changes a limit in the environment."""

import math
import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Limit:
    variable: str
    default: "float | Limit"
    most: float = 1e9

    @property
    def value(self) -> float:
        """The limit in force. Raises `ValueError` if the variable is not valid."""
        text = os.environ.get(self.variable, "").strip()
        default = self.default
        default = default.value if isinstance(default, Limit) else default
        try:
            value = float(text or default)
        except ValueError:
            value = math.nan
        if not 0 < value <= self.most:
            raise ValueError(
                f"{self.variable} must be a number above 0 and at most "
                f"{self.most:,.0f}, got {text!r}. Unset it to get {default:g}."
            )
        return value

    def __str__(self) -> str:
        return f"{self.value:,.10g}"

    @property
    def remedy(self) -> str:
        """The end of a refusal's message, which names the variable to raise."""
        return f"or have the operator raise {self.variable}"


SEQUENCES = Limit("VLLM_MAX_REQUEST_SEQUENCES", 65536)
COPIED_MIB = Limit("VLLM_MAX_REQUEST_COPIED_MIB", 2048)
VALUES = Limit("VLLM_MAX_REQUEST_VALUES", 2_000_000)
# Pickle and deepcopy run out of stack a few hundred levels down.
NESTING = Limit("VLLM_MAX_REQUEST_NESTING", 64, most=200)
GRAMMAR_SECONDS = Limit("VLLM_MAX_GRAMMAR_COMPILE_SECONDS", 30)
SPEC_SECONDS = Limit("VLLM_MAX_SPEC_COMPILE_SECONDS", GRAMMAR_SECONDS)
IN_STEP_SECONDS = Limit(SPEC_SECONDS.variable, 3)
"""For specs that a worker may compile, while the whole batch waits."""
COMPILE_MIB = Limit("VLLM_MAX_COMPILE_MIB", 2048)
CACHE_MIB = Limit("VLLM_MAX_CONSTRAINT_CACHE_MIB", 512)
MASK_SECONDS = Limit("VLLM_MAX_MASK_SECONDS", 0.5)
PROCESSOR_SECONDS = Limit("VLLM_MAX_PROCESSOR_SECONDS", 60)
"""After which a processor that has not returned makes the server unhealthy."""


def check_limits() -> None:
    """Raise `ValueError` if a variable is set to something that is not a limit."""
    for limit in globals().values():
        if isinstance(limit, Limit):
            _ = limit.value


def is_nested_too_deeply(value: object, wrapping: int = 0) -> bool:
    """Whether lists and dicts nest past the limit, `wrapping` outer levels aside."""
    containers = (dict, list, tuple)
    level = [value] if isinstance(value, containers) else []
    for _ in range(int(NESTING.value) + wrapping):
        if not level:
            break
        # By identity, as a Python value may hold one list many times.
        inner = {
            id(item): item
            for each in level
            for item in (each.values() if isinstance(each, dict) else each)
            if isinstance(item, containers)
        }
        level = list(inner.values())
    return bool(level)


def nesting_refusal(name: str) -> str:
    """The message for a value that is nested too deeply."""
    return (
        f"{name} is nested deeper than {NESTING} levels. Flatten it, {NESTING.remedy}"
    )
