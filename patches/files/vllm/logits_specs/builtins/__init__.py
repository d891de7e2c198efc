# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The processors that come with vLLM: a module for each family or library.

Each module here names its processors in `BUILTINS`, a dict of `Builtin`.
"""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from vllm.constraints.vocabulary import Vocabulary
from vllm.constraints.waiting import Check

from ..batched import BatchedProcessor
from ..runtime.callables import Processor


@dataclass
class Spent:
    """What one request's checks have cost so far."""

    suits_the_core: bool
    """Whether it has one constraint at most, which an engine core could compile."""
    seconds: float = 0.0


class Checker(Protocol):
    """Checks in the front end what would take a factory too long. For any thread."""

    def check(self, processor: object, spent: Spent) -> Check[bytes]:
        """Gives any data for the processor's `prepared`, and adds its time to `spent`.

        Raises `LogitsSpecError` or `Overloaded`.
        """


@dataclass(frozen=True)
class Builtin:
    """A processor that comes with vLLM."""

    factory: Callable[..., Processor | BatchedProcessor]
    """Takes the `Vocabulary` and the spec's arguments. Raises `LogitsSpecError`."""
    kind: Literal["token_list", "constraint", "ban", "sampler"]
    """A token list has one mask for all steps, and a constraint keeps the output in a
    language. The other two are batched, and change their logits in place: a ban may
    leave no token, and a sampler never does."""
    new_checker: Callable[[Vocabulary, str], Checker] | None = None
    """Called once for each engine, with its vocabulary and its model's name."""
    library: tuple[str, str] | None = None
    """The module and the distribution that it needs. The operator must then list it."""


def find_builtins() -> dict[str, Builtin]:
    """The built-ins of all modules here, by name."""
    found: dict[str, Builtin] = {}
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        found |= importlib.import_module(module.name).BUILTINS
    return found
