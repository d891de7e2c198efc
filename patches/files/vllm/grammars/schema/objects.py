# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Writes the shape of an object as a part of a rule.

Required keys come in the schema's order, and other named keys at any point. Unnamed
keys come after the required ones, unless the object has key patterns. Where keys are
counted, they come after all named ones, and last come the keys by which the object
fails a negated schema (see `Witness`), in a fixed order. Where unnamed keys have to be
different keys, as for `minProperties`, and no matcher can see to that, they differ in
their first or else last character.

All named keys keep the schema's order where `maxProperties` could leave no room for a
dependency or a witness. So they do where `AnyOrder` has too few bits for them, unless
keys are not counted and a matcher keeps them from coming twice. Then unnamed keys too
come at any point.
"""

import string
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from ..language.characters import complement, ranges_of
from ..language.dead_ends import unless_empty
from ..language.nodes import (
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Chars,
    Node,
    Text,
    alt,
    both,
    lexeme,
    optional,
    provided,
    repeat,
    seq,
    text,
)
from ..memos import memo
from . import strings
from .document import OPENING_KEYWORDS
from .key_order import AnyOrder, most_free_keys
from .keys import Keys, Kinds, is_strict
from .lists import MOST_IN_ANY_ORDER, ValueWriter
from .repeats import Note, is_open
from .shapes import Goal, Shape, Witness, joined

_LETTERS = string.ascii_letters + string.digits
_CHARACTERS = [*map(Text, _LETTERS), Chars(complement(ranges_of(_LETTERS)))]
_BY_FIRST_OR_LAST = [
    [seq(char, ANY_TEXT) for char in _CHARACTERS],
    [seq(ANY_TEXT, char) for char in _CHARACTERS],
]

_State = tuple[int, int, frozenset[str], frozenset[str]]
"""How far an object has got through its named keys.

That is the next key's index, the number of keys so far, and the later keys that
dependencies now demand and forbid.
"""


def write_objects(shapes: list[Shape], writer: ValueWriter) -> list[Note]:
    """The notes that have the parts of a rule for one value's shapes of objects.

    A `Strictness` gives way if it would leave no object. Raises `TooManyStates` if
    counts, patterns or dependencies combine into too many cases.
    """
    required = [set(shape.required) for shape in shapes]
    always_required = set.intersection(*required) if required else set()

    def write(is_closed: Callable[[Shape], bool]) -> list[Note]:
        return [_Object(s, is_closed(s), writer).write(always_required) for s in shapes]

    if writer.declared_keys_only:
        return write(_names_all_keys)
    notes = write(is_strict)
    if any(map(is_strict, shapes)) and all(note.part is NOTHING for note in notes):
        return write(lambda _: False)
    return notes


class _Object:
    def __init__(self, shape: Shape, is_closed: bool, writer: ValueWriter) -> None:
        self._shape, self._writer, self._lists = shape, writer, writer.lists
        self._possible = Keys(shape, is_closed, writer.algebra)
        self._keys = self._possible.named
        self._required = set(shape.required)
        self._note = Note(shape, values={key: [] for key in self._keys})
        self._note.single_keys = set(self._keys)
        self._members = {key: self._named_member(key) for key in self._keys}
        self._has_patterns = bool(shape.required) and any(
            r.patterns for r in shape.rules
        )
        self._endings: dict[int, Node] = {}

    def write(self, always_required: set[str]) -> Note:
        shape, note = self._shape, self._note
        closed = self._in_any_order(always_required)
        closed = closed or self._lists.closed("{}", self._in_order())
        is_needed = shape.required or shape.least or shape.witnesses
        note.part = self._lists.opened("{}", closed, not is_needed)
        has_room = shape.most is None or shape.most > len(shape.required) + 1
        if has_room and (shape.witnesses or not _are_listed(self._unnamed)):
            note.loose_keys += [
                (key, self._any_member([(key, goal)])) for key, goal in self._unnamed
            ]
        return note

    def _in_order(self) -> Node:
        """The list of members, with all named keys in the schema's order."""
        if self._is_counted() or self._shape.needs:
            first: _State = (0, 0, frozenset(), frozenset())
            return self._lists.walk(first, self._moves)
        required = [key in self._required for key in self._keys]
        every = [*self._members.values(), self._others(0, None)]
        return self._lists.in_a_row(every, [*required, False])

    def _in_any_order(self, always_required: set[str]) -> Node | None:
        """The closed list, or None where all keys keep the schema's order."""
        shape, members = self._shape, self._members
        in_order = _ordered_keys(shape, always_required)
        ordered = {key: members[key] for key in members if key in in_order}
        needed = {key: members[key] for key in shape.required if key not in in_order}
        free = {
            key: member
            for key, member in members.items()
            if member is not NOTHING and key not in self._required
        }
        if not self._is_counted() and _are_listed(self._unnamed):
            free |= self._listed_members(self._unnamed)
        most_keys = len(self._required) + len(free) + len(shape.witnesses)
        is_tight = shape.most is not None and shape.most < most_keys
        has_any_order = (
            free or needed or (self._has_patterns and not self._is_counted())
        )
        if not has_any_order or (is_tight and (shape.needs or shape.witnesses)):
            return None
        num_bits, loose = most_free_keys(len(ordered)) - len(needed), {}
        if (
            len(free) > num_bits
            and self._writer.bans_repeats
            and not self._is_counted()
        ):
            linked = {key for pair in shape.needs for key in pair}
            loose = {key: free.pop(key) for key in list(free) if key not in linked}
        if len(free) > num_bits:
            return None
        free = {key: provided(free[key], self._needed_by(key)) for key in free}
        order = AnyOrder(self._lists, ordered, needed, free, shape.needs)
        if self._is_counted():
            return self._counted(order, len(free))
        self._note.single_keys = {*ordered, *needed, *free}
        return self._uncounted(order, alt(free.values()), loose)

    def _counted(self, order: AnyOrder, num_optional: int) -> Node:
        """The named keys in this order, and then as many others as the counts allow."""
        shape, fewest = self._shape, len(self._required)
        top = max(shape.least, fewest, 1) if shape.most is None else shape.most
        counts = range(fewest, min(top, fewest + num_optional) + 1)
        whole = order.before([*map(self._ending, counts)], shape.most is not None)
        return provided(whole, self._in_order())

    def _uncounted(self, order: AnyOrder, single: Node, loose: dict[str, Node]) -> Node:
        """The keys in this order, of which `single` is any optional one, and others.

        Only the matcher keeps the `loose` members from coming twice.
        """
        required, note = self._shape.required, self._note
        note.loose_keys += [(Shape("string", (key,)), loose[key]) for key in loose]
        note.offers_loose_keys = bool(loose)
        other = self._any_member([] if _are_listed(self._unnamed) else self._unnamed)
        if loose:
            other = self._lists.new_rule(alt([*loose.values(), other]))
        fewest = [self._members[key] for key in required] or [alt([single, other])]
        shortest = seq(*fewest, self._needed_by(*required))
        return provided(order.among(other, bool(loose) or self._has_patterns), shortest)

    @cached_property
    def _unnamed(self) -> Kinds:
        """The keys that the object may have besides the named ones."""
        return [] if self._shape.most == 0 else self._possible.unnamed()

    def _is_counted(self) -> bool:
        """Whether the end of the list depends on the number of named keys in it."""
        shape = self._shape
        is_too_short = shape.least > max(len(shape.required), 1)
        return is_too_short or shape.most is not None or bool(shape.witnesses)

    def _needed_by(self, *keys: str) -> Node:
        """The members that these keys depend on, directly or not, in any order."""
        found = list(keys)
        for key in found:
            wanted = dict.fromkeys(b for a, b in self._shape.needs if a == key)
            found += [other for other in wanted if other not in found]
        return seq(*(self._members[key] for key in found[len(keys) :]))

    def _ending(self, count: int) -> Node:
        """What follows the last named key, if there are that many."""
        if count not in self._endings:
            shape = self._shape
            least = max(shape.least - count, 0)
            most = None if shape.most is None else shape.most - count
            others = self._lists.after(count, self._others(least, most))
            may_end = count and not least and not shape.witnesses
            self._endings[count] = optional(others) if may_end else others
        return self._endings[count]

    def _named_member(self, key: str) -> Node:
        if not self._possible.allows(key):
            return NOTHING
        return self._member(text(key), self._shape.value_goal(key), key)

    def _member(self, key: Node, goal: Goal, name: str | None = None) -> Node:
        """The part of a rule for a key of this regex, its colon and its value.

        `name` is the key, if a keyword names it.
        """
        if key is NOTHING:
            return NOTHING
        value = self._note.add(name, self._writer.value(goal))
        return seq(lexeme(strings.quoted(key, self._lists.style.colon)), value)

    def _moves(self, state: _State) -> Iterator[tuple[Node, _State | None]]:
        """What may be written in this state, with the next state, for `Lists.walk`."""
        shape = self._shape
        index, count, needed, banned = state
        if index == len(self._keys):
            yield self._ending(count), None
            return
        key = self._keys[index]
        wants, wanted_by = self._links.get(key, (frozenset(), frozenset()))
        if key not in self._required and key not in needed:
            yield EMPTY, (index + 1, count, needed, banned - {key} | wanted_by)
        if key not in banned and count != shape.most:
            top = shape.most or max(shape.least, 1)
            then = (index + 1, min(count + 1, top), needed - {key} | wants, banned)
            yield self._lists.after(count, self._members[key]), then

    @cached_property
    def _links(self) -> dict[str, tuple[frozenset[str], frozenset[str]]]:
        """For each key, the later keys that it needs and those that need it."""
        needs, place = self._shape.needs, {key: i for i, key in enumerate(self._keys)}
        return {
            key: (
                frozenset(b for a, b in needs if a == key and place[b] > place[key]),
                frozenset(a for a, b in needs if b == key and place[a] > place[key]),
            )
            for key in {key for pair in needs for key in pair}
        }

    def _others(self, least: int, most: int | None) -> Node:
        """A list of that many keys that no keyword names, with their values.

        The rules let a key come twice where the object is valid all the same.
        """
        if most == 0:
            return NOTHING
        if not self._shape.witnesses:
            return self._list_of(self._unnamed, least, most)
        return alt(
            self._ending_with(witnesses, least, most)
            for witnesses in _ways_to_share_keys(self._shape.witnesses)
        )

    def _ending_with(
        self, witnesses: list[Witness], least: int, most: int | None
    ) -> Node:
        """`_others`' list, whose last members are a key for each witness.

        They come last because a parser keeps the last value of a key that comes twice.
        """
        any_key, comma = self._unnamed, self._lists.style.comma

        def after_others(count: int, last: list[Kinds], must_differ: bool) -> Node:
            if most is not None and most < count + len(last):
                return NOTHING
            before = seq(
                self._list_of(any_key, count, most and most - len(last)), comma
            )
            if must_differ and len(last) > 1:
                end = self._different_keys(last, any_key)
            else:
                members = [self._any_member(kinds) for kinds in last]
                end = self._lists.in_a_row(members, [True] * len(members))
            return seq(before if count else optional(before), end)

        witnesses = sorted(witnesses, key=lambda witness: bool(witness.value))
        last = [self._possible.unnamed(*witness) for witness in witnesses]
        if not all(is_open(key) for kinds in last for key, _ in kinds):
            self._note.needs_repeats = True  # Earlier keys could use up its keys.
        has_value_to_lose = any(witness.value for witness in witnesses[:-1])
        if least <= len(last):
            return after_others(0, last, least > 1 or has_value_to_lose)
        # Either the keys before the witnesses are enough, or the witnesses count too.
        return alt(
            [
                after_others(least, last, has_value_to_lose),
                after_others(0, [any_key] * (least - len(last)) + last, True),
            ]
        )

    def _list_of(self, kinds: Kinds, least: int, most: int | None) -> Node:
        """A list of that many members whose keys are of these kinds."""
        lists = self._lists
        if _are_listed(kinds):
            return lists.distinct([*self._listed_members(kinds).values()], least, most)
        member = lists.new_rule(self._any_member(kinds))
        are_open = bool(kinds) and all(is_open(key) for key, _ in kinds)
        if least > 1 and are_open and self._writer.counts_loose_keys:
            self._note.counts_loose_keys = True
            return lists.repeated(member, least, most)
        if least <= 1:
            return lists.repeated(member, least, most)
        # A key that comes twice counts once, so these must differ in a visible way.
        more = repeat(lists.after(1, member), 0, most and most - least)
        for marks in _ways_to_tell_apart(kinds):
            members = list(self._by_mark(kinds, marks).values())
            if len(members) >= least:
                return lists.distinct(members, least, least, more)
        return NOTHING

    def _different_keys(self, row: list[Kinds], any_key: Kinds) -> Node:
        """A list with a member for each entry of the row, and no key twice."""
        for marks in _ways_to_tell_apart(any_key):
            if len(self._by_mark(any_key, marks)) < len(row):
                continue
            slots = [self._by_mark(kinds, marks) for kinds in row]
            if (found := self._lists.one_from_each(slots)) is not NOTHING:
                return found
        return NOTHING

    def _listed_members(self, kinds: Kinds) -> dict[str, Node]:
        goals = {name: goal for key, goal in kinds for name in key.values or ()}
        members = {name: self._member(text(name), goal) for name, goal in goals.items()}
        return {name: each for name, each in members.items() if each is not NOTHING}

    def _any_member(self, kinds: Kinds) -> Node:
        return alt(self._member(strings.contents(key), goal) for key, goal in kinds)

    def _by_mark(self, kinds: Kinds, marks: list[Node]) -> dict[int, Node]:
        """For the index of each mark that some key has, the members with such a key."""
        members = (
            alt(
                self._member(_marked(strings.contents(key), mark), goal)
                for key, goal in kinds
            )
            for mark in marks
        )
        return {i: member for i, member in enumerate(members) if member is not NOTHING}


def _ordered_keys(shape: Shape, always_required: set[str]) -> set[str]:
    """The required keys that keep the schema's order.

    A key does not if it is declared as optional, and only one case of a choice or a
    condition requires it.
    """
    if shape.constant or always_required.issuperset(shape.required):
        return set(shape.required)
    return always_required | {
        key
        for schema in shape.included
        for key in schema.keywords.get("required", ())
        if key in schema.keywords.get("properties", ())
    }


def _names_all_keys(shape: Shape) -> bool:
    """Whether a spec's `declared_keys_only` applies to the shape."""
    names = {name for schema in shape.included for name in schema.keywords}
    return "properties" in names and OPENING_KEYWORDS.isdisjoint(names)


def _ways_to_share_keys(witnesses: Sequence[Witness]) -> Iterator[list[Witness]]:
    """Each way to group the witnesses, with a group joined into one."""
    if not witnesses:
        yield []
        return
    for rest in _ways_to_share_keys(witnesses[1:]):
        for i, other in enumerate(rest):
            yield [*rest[:i], joined(witnesses[0], other), *rest[i + 1 :]]
        yield [witnesses[0], *rest]


def _are_listed(kinds: Kinds) -> bool:
    return all(key.values is not None for key, _ in kinds)


def _ways_to_tell_apart(kinds: Kinds) -> list[list[Node]]:
    """Lists of marks for these keys, the best list first.

    A mark is a regex, such as "begins with a". Keys that match different marks of one
    list are different keys, which a grammar cannot otherwise ensure.
    """
    if not _are_listed(kinds):
        return _BY_FIRST_OR_LAST
    names = list(dict.fromkeys(name for key, _ in kinds for name in key.values or ()))
    count = min(len(names), MOST_IN_ANY_ORDER)
    return [[alt(map(text, names[i::count])) for i in range(count)]]


@memo
def _marked(keys: Node, mark: Node) -> Node:
    """The keys that have the mark, or `NOTHING`."""
    return unless_empty(both([keys, mark]))
