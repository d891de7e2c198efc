# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Decides where each of a request's constraints runs, and from which token on.

An engine core can compile off the step, mask during the forward pass and check drafts,
but it sends the worker only one mask for each token.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from vllm.grammars.constraint import Constraint

from .constrained import Constrained
from .registry import BUILTINS, CONSTRAINTS, Registry, is_batched
from .spec import spec_name


@dataclass(frozen=True)
class Placement:
    """Where a request's constraints run, as the core tells the worker.

    The numbers are positions in the request's list of processors.
    """

    in_core: tuple[int, ...] = ()
    """The constraints that make the core's mask, which the worker applies at their
    place in the list.
    """
    after_reasoning: frozenset[int] = frozenset()
    """The constraints that hold only for the answer."""
    parser_kwargs: bytes = b""
    """The arguments of the worker's reasoning parser. They are encoded, as a client's
    value could be nested too deeply for the pickle that carries a whole batch.
    """


def find_constraints(
    registry: Registry, processors: Sequence[object]
) -> dict[int, Constrained[Any]]:
    """The constraints by position. Raises `LogitsSpecError` for a wrong one."""
    return {
        position: cast(Constrained[Any], registry.build_for(entry))
        for position, entry in enumerate(processors)
        if spec_name(entry) in CONSTRAINTS
    }


def held_after_reasoning(
    constraints: Mapping[int, Constrained[Any]],
    mentions_its_end: Callable[[Constraint], bool],
) -> frozenset[int]:
    """The positions of the constraints that leave a model's reasoning free."""
    return frozenset(
        position
        for position, each in constraints.items()
        if each.enable_in_reasoning is False
        or not (each.enable_in_reasoning or mentions_its_end(each.constraint))
    )


def choose_for_core(
    processors: Sequence[object],
    constraints: Mapping[int, Constrained[Any]],
    after_reasoning: frozenset[int],
) -> tuple[int, ...]:
    """The positions of the constraints that the engine core will enforce.

    They are the first constraint on llguidance, and the later ones that can share its
    mask: those start at the same token, and no processor that reads scores lies
    between.
    """
    chosen: list[int] = []
    for position, entry in enumerate(processors):
        if chosen and not (spec_name(entry) in BUILTINS or is_batched(entry)):
            break
        each = constraints.get(position)
        if each is None or each.constraint.library != "llguidance":
            continue
        first = chosen[0] if chosen else position
        if (position in after_reasoning) == (first in after_reasoning):
            chosen.append(position)
    return tuple(chosen)
