# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Rules for what stands between brackets: an array's items or an object's members."""

from collections.abc import Callable, Hashable, Iterable
from itertools import product
from math import prod
from typing import Protocol, TypeVar

from ..language.nodes import (
    EMPTY,
    NOTHING,
    Guarded,
    Node,
    Ref,
    Rules,
    alt,
    optional,
    repeat,
    seq,
)
from .algebra import Algebra
from .shapes import Goal, Shape
from .style import Style

State = TypeVar("State", bound=Hashable)

MOST_IN_ANY_ORDER = 64
"""A rule's parameter in llguidance has that many bits, one for each member used."""
_MOST_STATES = 20_000
_MOST_RESERVATIONS = 256
_LONGEST_ROW = 64


class TooManyStates(Exception):
    """A list would need more rules than is reasonable."""


class Lists:
    """Writes lists as parts of rules, and adds the rules that they need to `rules`.

    A *list* is one member or more with commas between them, and no brackets.
    """

    def __init__(self, rules: Rules, prefix: str, style: Style) -> None:
        self._rules, self._prefix, self.style = rules, prefix, style
        self._brackets = {pair: style.brackets(pair) for pair in ("[]", "{}")}

    def new_rule(self, body: Node = NOTHING) -> Ref:
        """A reference to a new rule."""
        name = f"{self._prefix} {len(self._rules)}"
        self._rules[name] = body
        return Ref(name)

    def define(self, rule: Ref, body: Node) -> None:
        """Gives a rule from `new_rule` its body, which may refer to the rule."""
        self._rules[rule.name] = body

    def bracketed(self, pair: str, members: Node, may_be_empty: bool) -> Node:
        """The list within the pair of brackets, or if `may_be_empty` the pair alone."""
        return self.opened(pair, self.closed(pair, members), may_be_empty)

    def opened(self, pair: str, closed: Node, may_be_empty: bool) -> Node:
        """`bracketed`'s result, for a list that has its closing bracket."""
        opening, _, empty = self._brackets[pair]
        return alt([seq(opening, closed), empty if may_be_empty else NOTHING])

    def closed(self, pair: str, members: Node) -> Node:
        """The list, or the end of one, and then the pair's closing bracket."""
        return seq(members, self._brackets[pair][1])

    def repeated(self, member: Node, least: int, most: int | None) -> Node:
        """A list that has the member from `least` to `most` times."""
        if most == 0:
            return NOTHING
        more = seq(self.style.comma, member)
        return seq(member, repeat(more, max(least - 1, 0), most and most - 1))

    def in_a_row(self, members: list[Node], are_required: list[bool]) -> Node:
        """A list of the members in this order. Those not required may be left out."""
        comma = self.style.comma
        if True in are_required:
            first = are_required.index(True)
            row = [optional(seq(member, comma)) for member in members[:first]]
            row.append(members[first])
            for member, is_required in zip(
                members[first + 1 :], are_required[first + 1 :], strict=True
            ):
                row += (
                    [comma, member] if is_required else [optional(seq(comma, member))]
                )
            return seq(*row)
        return self._some_of([member for member in members if member is not NOTHING])

    def _some_of(self, members: list[Node]) -> Node:
        """A list of any of the members, in this order. Halving keeps rules small."""
        if len(members) < 2:
            return alt(members)
        left, right = (
            self._some_of(half)
            for half in (members[: len(members) // 2], members[len(members) // 2 :])
        )
        return self.new_rule(
            alt([seq(left, optional(seq(self.style.comma, right))), right])
        )

    def distinct(
        self, members: list[Node], least: int, most: int | None, after: Node = EMPTY
    ) -> Node:
        """A list of `least` to `most` of the members, none twice, and then `after`.

        If there are over `MOST_IN_ANY_ORDER` members, they come only in the given
        order.
        """
        most = len(members) if most is None else min(most, len(members))
        if max(least, 1) > most:
            return NOTHING
        if len(members) > MOST_IN_ANY_ORDER:
            return seq(self._in_order(members, least, most), after)
        one, rest = self.new_rule(), self.new_rule()
        self._rules[one.name] = alt(
            Guarded(seq(member, Ref(rest.name, f"set_bit({i})")), f"bit_clear({i})")
            for i, member in enumerate(members)
        )
        again = seq(self.style.comma, Ref(one.name, "_"))
        self._rules[rest.name] = alt(
            [
                Guarded(after, f"bit_count_ge(_, {least})"),
                Guarded(again, f"bit_count_lt(_, {most})"),
            ]
        )
        return self.new_rule(Ref(one.name, "0x0"))

    def one_from_each(self, slots: list[dict[int, Node]]) -> Node:
        """A list with one member from each slot in turn, and no number twice.

        A slot has its members by a number below `MOST_IN_ANY_ORDER`. Raises
        `TooManyStates`.
        """
        # Earlier members could use up the numbers of a small slot, which would be a
        # dead end. So each choice for the small slots is reserved from the start.
        small = {i: slot for i, slot in enumerate(slots) if len(slot) < len(slots)}
        if prod(map(len, small.values())) > _MOST_RESERVATIONS:
            raise TooManyStates
        return alt(
            self._with_reserved(slots, dict(zip(small, numbers, strict=True)))
            for numbers in product(*small.values())
            if len(set(numbers)) == len(numbers)
        )

    def _with_reserved(
        self, slots: list[dict[int, Node]], reserved: dict[int, int]
    ) -> Node:
        """`one_from_each`'s list, given the number of some slots by their index."""
        rules = [self.new_rule() for _ in slots]
        for index, slot in enumerate(slots):
            test = "bit_set" if index in reserved else "bit_clear"
            options = []
            for number in [reserved[index]] if index in reserved else slot:
                member = slot[number]
                if index + 1 < len(slots):
                    rest = Ref(rules[index + 1].name, f"set_bit({number})")
                    member = seq(member, self.style.comma, rest)
                options.append(Guarded(member, f"{test}({number})"))
            self._rules[rules[index].name] = alt(options)
        taken = sum(1 << number for number in reserved.values())
        return self.new_rule(Ref(rules[0].name, hex(taken)))

    def _in_order(self, members: list[Node], least: int, most: int) -> Node:
        if least <= 1 and most == len(members):
            return self._some_of(members)
        top = most if most < len(members) else least

        def moves(
            state: tuple[int, int],
        ) -> Iterable[tuple[Node, tuple[int, int] | None]]:
            index, count = state
            if index == len(members):
                yield EMPTY if count >= max(least, 1) else NOTHING, None
                return
            yield EMPTY, (index + 1, count)
            if count < most:
                member = self.after(count, members[index])
                yield member, (index + 1, min(count + 1, top))

        return self.walk((0, 0), moves)

    def after(self, count: int, member: Node) -> Node:
        """The member, with a comma if `count` members stand before it."""
        return seq(self.style.comma, member) if count else member

    def walk(
        self,
        first: State,
        moves: Callable[[State], Iterable[tuple[Node, State | None]]],
    ) -> Node:
        """The part of a rule for all paths through a state machine, `first` to None.

        `moves` gives what may be written in a state, each with the next state. A move
        may stay in its state, but must not go back to an earlier one. Raises
        `TooManyStates`.
        """
        found: dict[State, dict[State | None, list[Node]]] = {}
        done: dict[State | None, list[Node]] = {None: []}
        num_ways_in: dict[State | None, int] = {}
        order: list[State] = []
        waiting = [(first, False)]
        while waiting:
            state, is_finished = waiting.pop()
            if is_finished:
                order.append(state)
            elif state not in found:
                ways = found.setdefault(state, {})
                for node, then in moves(state):
                    if node is not NOTHING:
                        ways.setdefault(then, []).append(node)
                waiting.append((state, True))
                for then in ways.keys() - {state}:
                    num_ways_in[then] = num_ways_in.get(then, 0) + 1
                waiting += [
                    (s, False) for s in ways if s is not None and s not in found
                ]
                if len(found) > _MOST_STATES:
                    raise TooManyStates
        for state in order:
            ways = found[state]
            loop = repeat(alt(ways.pop(state, [])))
            rows = [[_one_of(nodes), *done[then]] for then, nodes in ways.items()]
            rows = [row for row in rows if NOTHING not in row]
            row = rows[0] if len(rows) == 1 else [alt(seq(*row) for row in rows)]
            row = [node for node in (loop, *row) if node is not EMPTY]
            is_plain = len(rows) == 1 and len(row) < _LONGEST_ROW
            if rows and not (
                is_plain and (num_ways_in.get(state, 0) < 2 or len(row) < 2)
            ):
                row = [self.new_rule(seq(*row))]
            done[state] = row
        return seq(*done[first])


class ValueWriter(Protocol):
    """Writes the values inside an array or an object. `grammar.Writer` is one."""

    algebra: Algebra
    lists: Lists
    declared_keys_only: bool
    bans_repeats: bool
    """Whether a matcher will keep keys and unique items from coming twice."""
    counts_loose_keys: bool
    """Whether it will do so in every object, so that `minProperties` can rely on it."""

    def value(self, goal: Goal, is_compared: bool = False) -> Node:
        """The part of a rule for a value that satisfies the goal.

        `is_compared` says that the matcher will compare it with other items.
        """

    def write(self, shapes: list[Shape]) -> Node:
        """The part of a rule for a value of any of the shapes."""


def _one_of(nodes: list[Node]) -> Node:
    others = alt(node for node in nodes if node is not EMPTY)
    return optional(others) if EMPTY in nodes else others
