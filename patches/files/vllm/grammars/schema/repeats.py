# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Finds a schema's `Places`, and checks that banning repeats leaves no dead end.

The matcher looks ahead to the end of an element, and no further. So wherever an element
is demanded, a new one must be left.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from json.encoder import encode_basestring

from ..language.counting import count_texts
from ..language.nodes import NOTHING, Lexeme, Node, Ref, Rules, lexeme, rewriter
from ..places import Case, Label, Place, Places, Supply, least_of, padded
from . import scalars, strings
from .algebra import Algebra
from .document import Refusal, Schema
from .shapes import Shape

_MOST_PLACES = 20_000
_CONTAINERS = ("array", "object")


@dataclass(eq=False)
class Note:
    """How the objects or the arrays of one shape were written."""

    shape: Shape
    part: Node = NOTHING
    values: dict[str | int | None, list[Node]] = field(default_factory=dict)
    """The parts of its values, by key or index. None is any that is not named."""
    loose_keys: list[tuple[Shape, Node]] = field(default_factory=list)
    """The sets of keys that the grammar may repeat, each with its members' part."""
    offers_loose_keys: bool = False
    """Whether they may all come wherever any key may."""
    single_keys: set[str] = field(default_factory=set)
    """The keys that it lists, and allows only once."""
    counts_loose_keys: bool = False
    """Whether the grammar would count a repeated key twice, for `minProperties`."""
    has_loose_items: bool = False
    """Whether the grammar may repeat an item."""
    needs_repeats: bool = False
    """As in `Case`."""

    def add(self, label: str | int | None, value: Node) -> Node:
        """The part of a rule for a value, once it is noted under its key or index."""
        self.values.setdefault(label, []).append(value)
        return value


def is_open(shape: Shape) -> bool:
    """Whether the shape has strings, and each beginning could go on without end."""
    is_free = shape.values is None and not (shape.patterns or shape.formats)
    return shape.kind == "string" and is_free and shape.most is None


def may_miscount_keys(notes: Mapping[Node, list[Note]]) -> bool:
    """Whether an object that counts loose keys could be where keys may repeat."""
    every = [note for each in notes.values() for note in each]
    is_needed = any(note.needs_repeats for note in every)
    return is_needed and any(note.counts_loose_keys for note in every)


def find_places(
    whole: Node,
    notes: Mapping[Node, list[Note]],
    rules: Rules,
    algebra: Algebra,
    spells_all: bool,
) -> Places | None:
    """The places within the part `whole`, or None if nothing can come twice.

    `notes` has the notes of each value's part. `spells_all` says that the tokenizer can
    write any JSON. The rules must have no dead ends. Raises `Refusal` for a
    `uniqueItems` that could lead into one.
    """
    return _Finder(notes, rules, algebra, spells_all).find(whole)


class _Finder:
    def __init__(
        self,
        notes: Mapping[Node, list[Note]],
        rules: Rules,
        algebra: Algebra,
        spells_all: bool,
    ) -> None:
        self._spells_all = spells_all
        self._notes_of, self._rules, self._algebra = notes, rules, algebra
        self._without_dead_ends = rewriter(self._cut)

    def find(self, whole: Node) -> Places | None:
        compared = [case for case in self._cases.values() if case.compared]
        if not compared:
            return None
        for note, case in self._cases.items():
            for label, values in note.values.items():
                case.inner[_spelled(label)] = self._cases_of(values)
        root = Place([Case("array", {None: self._cases_of([whole])})], {})
        if has_sets := any(case.kind == "array" for case in compared):
            self._check_sets(root)
        return Places(root, not has_sets and all(c.supply.is_open for c in compared))

    @cached_property
    def _cases(self) -> dict[Note, Case]:
        notes = dict.fromkeys(n for notes in self._notes_of.values() for n in notes)
        return {note: self._case(note) for note in notes}

    def _case(self, note: Note) -> Case:
        """The note's case, without those of its values."""
        case = Case(note.shape.kind, needs_repeats=note.needs_repeats)
        if note.has_loose_items and note.shape.unique:
            items = (
                s for i in _indices(note.shape) for s in self._items(note.shape, i)
            )
            case.compared = frozenset(item.kind for item in items)
        if keys := self._loose_keys(note):
            case.compared = frozenset(["string"])
            # Keys that must differ or fail a schema have less than the whole pattern.
            is_whole = note.shape.least <= 1 and not note.shape.witnesses
            if not (is_whole and all(map(self._is_endless, keys))):
                case.supply = self._spellable(_supply_of_keys(note, keys))
            if case.supply.listed is None:  # Or it has to see which are left.
                case.single_keys = frozenset(map(_quoted, note.single_keys))
        return case

    def _is_endless(self, shape: Shape) -> bool:
        """Whether tokens could go on without end, however the shape's string begins."""
        return is_open(shape) or (self._spells_all and strings.is_endless(shape))

    def _spellable(self, supply: Supply) -> Supply:
        """The supply, with no promise of elements that tokens might not spell."""
        if self._spells_all or supply.is_open:
            return supply
        return supply._replace(size=0, offered=())

    def _loose_keys(self, note: Note) -> list[Shape]:
        return [key for key, member in note.loose_keys if self._can_end(member)]

    def _cases_of(self, values: list[Node]) -> list[Case]:
        return [self._cases[n] for each in values for n in self._notes_of.get(each, ())]

    def _check_sets(self, root: Place) -> None:
        """Gives each place that compares items its supply. Raises `Refusal`."""
        notes = {case: note for note, case in self._cases.items()}
        found, seen = [root], {root}
        for place in found:
            if place.compared and place.cases[0].kind == "array":
                arrays = [notes[case] for case in place.cases]
                supplies = [self._supply(note, place) for note in arrays]
                if None in supplies:
                    raise _no_new_item(arrays, arrays[supplies.index(None)])
                place.supply = self._spellable(least_of(filter(None, supplies)))
            inner = (place.inside(at, k) for at in place.labels for k in _CONTAINERS)
            found += (new := [p for p in dict.fromkeys(inner) if p not in seen])
            seen.update(new)
            if len(found) > _MOST_PLACES:
                raise _asker(self._cases).refusal(
                    "uniqueItems",
                    "the choices around it combine into too many cases. Use fewer",
                )

    def _supply(self, note: Note, place: Place) -> Supply | None:
        """The supply of items for an array at the place. None if it could run out."""
        if not note.has_loose_items or not self._can_end(note.part):
            return Supply()
        if note.shape.contains:
            return None
        supplies = [self._supply_at(i, note, place) for i in _indices(note.shape)]
        return None if None in supplies else least_of(filter(None, supplies))

    def _supply_at(self, index: int, note: Note, place: Place) -> Supply | None:
        """`_supply` for one index, which past the prefix stands for all later ones."""
        array = note.shape
        label = index if index < len(array.prefix) else None
        containers = list(self._inner_notes(note, label))
        compared = [inner for inner in containers if inner.shape.kind in place.compared]
        if not all(
            self._can_grow(n, place.inside(label, n.shape.kind)) for n in compared
        ):
            return None
        demanded = 0  # How many items there are with the last one that must come here.
        if array.least > max(index, 1):
            demanded = array.least if label is None else index + 1
        items = [s for s in self._items(array, index) if s.kind not in _CONTAINERS]
        counts: dict[str, float] = {}
        for kind in {item.kind for item in items}:
            of_kind = [item for item in items if item.kind == kind]
            if kind in place.compared:
                counts[kind] = _count_items(of_kind, demanded)
            elif scalars.write(of_kind) is not NOTHING:
                counts[kind] = math.inf
        total = math.inf if containers else sum(counts.values())
        if total < demanded:
            return None
        if not containers and all(s.kind == "string" and s.values for s in items):
            listed = _sorted(_values(items))
            return Supply(total, False, listed, listed)
        if not containers and (offered := _listed_integers(items)):
            signed_zero = [padded(b"-0")] if padded(b"0") in offered else []
            return Supply(total, False, offered, (*signed_zero, *offered))
        are_open = all(self._is_endless(s) for s in items if s.kind in place.compared)
        return Supply(counts.get("string", total), are_open and not compared)

    def _inner_notes(self, note: Note, label: int | None) -> Iterator[Note]:
        for value in dict.fromkeys(note.values.get(label, ())):
            notes = self._notes_of.get(value, ())
            yield from (inner for inner in notes if self._can_end(inner.part))

    def _can_grow(self, note: Note, place: Place) -> bool:
        """Whether an array or object can always get another element before its end."""
        shape = note.shape
        if shape.most is not None or shape.witnesses or shape.contains:
            return False
        if shape.kind == "object":
            return any(map(is_open, self._loose_keys(note)))
        is_free = note.has_loose_items and not place.compared
        labels = [*range(len(shape.prefix)), None]
        return is_free and all(
            any(map(self._can_end, note.values.get(label, ()))) for label in labels
        )

    def _items(self, array: Shape, index: int) -> list[Shape]:
        shapes = self._algebra.shapes_of(array.item_goal(index))
        return [s for s in shapes if s.most is None or s.most >= s.least]

    def _can_end(self, part: Node) -> bool:
        return self._without_dead_ends(part) is not NOTHING

    def _cut(self, node: Node) -> Node | None:
        if isinstance(node, Ref) and self._rules[node.name] is NOTHING:
            return NOTHING
        return node if isinstance(node, Lexeme) else None


def _indices(array: Shape) -> range:
    """Each index of the prefix and the one after it, as far as items may come."""
    return range(len(array.prefix) + 1)[: array.most]


def _supply_of_keys(note: Note, loose: list[Shape]) -> Supply:
    """The supply of an object's keys, of which those in `loose` may come twice."""
    if any(map(is_open, loose)):
        return Supply()
    offered = _values(loose) if note.offers_loose_keys else set()
    unlisted = [strings.contents(keys) for keys in loose if keys.values is None]
    counts = (count_texts(lexeme(strings.quoted(r))) for r in unlisted)
    count = max([len(offered), *counts])
    if unlisted or not offered:
        return Supply(count, False, _sorted(offered))
    return Supply(count, False, _sorted(offered), _sorted(offered | note.single_keys))


def _values(listed: list[Shape]) -> set[str]:
    return {value for shape in listed for value in shape.values or ()}


def _sorted(texts: Iterable[str]) -> tuple[bytes, ...]:
    return tuple(sorted(map(_quoted, texts)))


def _listed_integers(items: list[Shape]) -> tuple[bytes, ...]:
    """The sorted and padded values, if all shapes are small ranges of integers."""
    found: set[int] = set()
    for item in items:
        is_range = item.values is None and not item.multiples
        if not is_range or (values := scalars.integers(item)) is None:
            return ()
        found.update(values)
    return tuple(sorted(padded(b"%d" % value) for value in found))


def _count_items(items: list[Shape], wanted: int) -> float:
    """A number of different values that the shapes have, as from `count_texts`."""
    if any(map(is_open, items)):
        return math.inf
    if all(item.kind == "string" and item.values for item in items):
        return len(_values(items))
    return count_texts(scalars.write(items, scalars.one_spelling()), wanted)


def _asker(notes: Iterable[Note]) -> Schema:
    """A schema whose `uniqueItems` the matcher has to enforce for one of the notes."""
    return next(n.shape.unique for n in notes if n.has_loose_items and n.shape.unique)


def _no_new_item(arrays: list[Note], short: Note) -> Refusal:
    """The error for the arrays of one place, of which `short` could run out."""
    if short.shape.unique:
        return short.shape.unique.refusal(
            "uniqueItems",
            "its items have fewer values than minItems, or are objects or arrays that "
            "cannot always grow, and so differ. Allow more, or remove it and drop "
            "duplicates from the output",
        )
    return _asker(arrays).refusal(
        "uniqueItems",
        "another case of a choice has an array in the same place, which may need an "
        "item twice. Give that one another key, or remove uniqueItems",
    )


def _quoted(key: str) -> bytes:
    return encode_basestring(key).encode(errors="surrogatepass")


def _spelled(label: str | int | None) -> Label:
    return _quoted(label) if isinstance(label, str) else label
