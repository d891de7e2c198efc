# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A constraint as `grammars` has rewritten it, in a form for other processes.

Rewriting is most of the work, and is done in Python. So only the trial does it.
"""

import json
import zlib
from itertools import chain
from typing import Any, NamedTuple

from vllm.grammars.constraint import Constraint
from vllm.grammars.places import Case, Place, Places, Supply

_KEY_SIZE = 32


class Rewritten(NamedTuple):
    text: str
    """The grammar, in llguidance's dialect."""
    places: Places | None
    has_any_layout: bool

    def pack(self, key: bytes) -> bytes:
        """The data of a `Translation`, for the constraint with this key."""
        parts = self._replace(places=self.places and _as_data(self.places))
        text = json.dumps(parts, default=lambda text: text.decode("latin-1"))
        return key + zlib.compress(text.encode(), 1)


class Translation(NamedTuple):
    """Stands for its constraint, wherever that is compiled or looked up."""

    data: bytes
    library: str = "llguidance"
    kind: str = "constraint"

    @property
    def key(self) -> bytes:
        return self.data[:_KEY_SIZE]

    def unpack(self) -> Rewritten:
        """What `Rewritten.pack` was called on."""
        text, places, layout = json.loads(zlib.decompress(self.data[_KEY_SIZE:]))
        return Rewritten(text, places and _from_data(*places), layout)


class TagTranslation(NamedTuple):
    """Stands for a structural tag. Its data is a JSON list of the rewritten parts."""

    tag: Constraint
    data: bytes
    library: str = "tags"
    kind: str = "structural_tag"

    @property
    def key(self) -> bytes:
        return self.tag.key


def _as_data(places: Places) -> Any:
    """The places as lists, in which a case is known by its number."""
    root = places.root
    cases, rows = list(root.cases), []
    numbers = {cases[0]: 0}
    for case in cases:
        for other in chain.from_iterable(case.inner.values()):
            if numbers.setdefault(other, len(cases)) == len(cases):
                cases.append(other)
        inner = [(at, [numbers[c] for c in each]) for at, each in case.inner.items()]
        sets = [*case.compared], [*case.single_keys]
        rows.append((case.kind, inner, *sets, case.needs_repeats, *case.supply))
    # A place that compares items has a supply of its own.
    known = [([numbers[c] for c in p.cases], p.supply) for p in root.known.values()]
    return rows, known, places.has_only_open_keys


def _from_data(rows: list[Any], known: list[Any], has_only_open_keys: bool) -> Places:
    def as_bytes(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(as_bytes, value))
        return value.encode("latin-1") if isinstance(value, str) else value

    cases = [Case(row[0]) for row in rows]
    for case, row in zip(cases, rows, strict=True):
        _, inner, compared, single_keys, case.needs_repeats, *supply = row
        case.inner = {as_bytes(at): [cases[n] for n in each] for at, each in inner}
        case.compared, case.supply = frozenset(compared), Supply(*as_bytes(supply))
        case.single_keys = frozenset(as_bytes(single_keys))
    root = Place(cases[:1], {})
    for numbers, supply in known:
        place = Place([cases[n] for n in numbers], root.known)
        place.supply = Supply(*as_bytes(supply))
        root.known[frozenset(place.cases)] = place
    return Places(root, has_only_open_keys)
