# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Where in a schema's JSON a key or an item must not come twice.

A grammar cannot say that, so a matcher follows these places beside it. An *element* is
an object's key or an array's item.

A place is known by the keys and indices that lead to it, and not by the case of a
choice that the output is in. So it has the rules of all cases that could apply there.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

Label = bytes | int | None
"""A key as JSON spells it, or an index. None stands for all that are not named."""
_DECIMALS = 16
"""More than a number in a unique array can have."""


def padded(number: bytes) -> bytes:
    """The number, which has no exponent, with a point and trailing zeros."""
    whole, _, fraction = number.partition(b".")
    return b"%s.%s" % (whole, fraction.ljust(_DECIMALS, b"0"))


class Supply(NamedTuple):
    """What is known of the different elements that a grammar offers somewhere."""

    size: float = math.inf
    """There are at least that many, and that many strings if there are any.

    Once that many are used, the matcher searches for a new one before each comma.
    """
    is_open: bool = True
    """Whether each is a string that could go on, however it begins."""
    offered: tuple[bytes, ...] = ()
    """Some that are offered whenever one is due, sorted, and as JSON spells them.

    Numbers are `padded`.
    """
    listed: tuple[bytes, ...] | None = None
    """All that are ever offered, in the same form, if they are known."""


@dataclass(eq=False)
class Case:
    """The objects or the arrays of one shape."""

    kind: str
    inner: dict[Label, list["Case"]] = field(default_factory=dict)
    """The cases of its values."""
    compared: frozenset[str] = frozenset()
    """The kinds of elements that the matcher must keep from coming twice."""
    supply: Supply = Supply()
    single_keys: frozenset[bytes] = frozenset()
    """The keys that the grammar itself allows only once."""
    needs_repeats: bool = False
    """Whether an object might have no end unless a key can come twice."""


class Place:
    """The objects or the arrays at the same keys and indices. Thread-safe.

    The places inside it are made at first use. `known` has all of one schema.
    """

    def __init__(
        self, cases: Iterable[Case], known: dict[frozenset[Case], "Place"]
    ) -> None:
        self.cases, self.known = tuple(cases), known
        self.labels = {label: None for case in self.cases for label in case.inner}
        self._inside: dict[tuple[Label, str], Place] = {}
        self.compared = frozenset[str]().union(*(case.compared for case in self.cases))
        if any(case.needs_repeats for case in self.cases):
            self.compared = frozenset()
        singles = [case.single_keys for case in self.cases if case.compared]
        self.single_keys = frozenset.intersection(*singles) if singles else frozenset()
        self.supply = least_of(case.supply for case in self.cases if self.compared)

    def inside(self, label: Label, kind: str) -> "Place":
        """The place of an "object" or an "array" under this key or index."""
        label = label if label in self.labels else None
        if (place := self._inside.get((label, kind))) is None:
            cases = dict.fromkeys(
                inner
                for case in self.cases
                for inner in case.inner.get(label, case.inner.get(None, ()))
                if inner.kind == kind
            )
            if (place := self.known.get(key := frozenset(cases))) is None:
                place = self.known.setdefault(key, Place(cases, self.known))
            self._inside[label, kind] = place
        return place


class Places(NamedTuple):
    """The places of a schema in which something could come twice."""

    root: Place
    """The whole value is inside it, under the label None."""
    has_only_open_keys: bool
    """Whether no items are compared, and the supply of all compared keys is open."""


def least_of(supplies: Iterable[Supply]) -> Supply:
    """What holds for each of the supplies."""
    every = list(supplies) or [Supply()]
    offered = set(every[0].offered).intersection(*(each.offered for each in every))
    listed = {element for each in every for element in each.listed or ()}
    return Supply(
        min(each.size for each in every),
        all(each.is_open for each in every),
        tuple(sorted(offered)),
        tuple(sorted(listed)) if all(each.listed for each in every) else None,
    )
