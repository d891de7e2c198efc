# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Rules for an object's members, where some keys may come at any point, once.

The rules pass on a parameter. From its lowest bit, it has a bit for each optional key
and each needed key, then the number of ordered keys so far, and last a bit that says
that some other member has been written.

The rules end with the closing brace. For a rule that can be empty, llguidance would
multiply out the conditions, which fails from about 16 dependencies on.
"""

from collections.abc import Collection, Iterable, Mapping

from ..language.nodes import EMPTY, NOTHING, Guarded, Node, Ref, alt, guarded, seq
from .lists import MOST_IN_ANY_ORDER, Lists

_OTHER_BIT = MOST_IN_ANY_ORDER - 1
_HAS_BEGUN = "ne(_, 0)"


def most_free_keys(num_ordered: int) -> int:
    """How many optional and needed keys fit beside that many ordered ones."""
    return _OTHER_BIT - num_ordered.bit_length()


class AnyOrder:
    """Writes one closed list. Each mapping has the members by their keys.

    All of `ordered` come, in their order. All of `needed` come, and any of `optional`,
    at any point. `needs` has pairs of keys: a list with the first has the second.
    """

    def __init__(
        self,
        lists: Lists,
        ordered: Mapping[str, Node],
        needed: Mapping[str, Node],
        optional: Mapping[str, Node],
        needs: Collection[tuple[str, str]],
    ) -> None:
        self._lists, self._ordered = lists, ordered
        self._needed, self._optional = needed, optional
        self._bits = {key: i for i, key in enumerate((*optional, *needed))}
        self._place = f"[{len(self._bits)}:{_OTHER_BIT}]"
        self._has_required = [f"bit_set({self._bits[key]})" for key in needed]
        if ordered:
            self._has_required.append(f"eq({self._place}, {len(ordered)})")
        self._is_whole = self._has_required + [
            f"or(bit_clear({self._bits[key]}), bit_set({self._bits[other]}))"
            if key in optional
            else f"bit_set({self._bits[other]})"
            for key, other in needs
            if other in optional and (key in self._bits or key in ordered)
        ]
        comma = Guarded(lists.style.comma, _HAS_BEGUN)
        self._comma = _passing(lists.new_rule(alt([comma, Guarded(EMPTY, "eq(_, 0)")])))

    def among(self, other: Node, is_early: bool) -> Node:
        """The list, with the member `other` in it any number of times.

        Unless `is_early`, that comes only after all required keys.
        """
        lists, rest = self._lists, self._lists.new_rule()
        ways = [
            *self._next_keys(rest, None),
            guarded(lists.closed("{}", EMPTY), _all([*self._is_whole, _HAS_BEGUN])),
        ]
        if other is not NOTHING:
            # A run of them is a loop, as recursion would slow a long object down.
            named = lists.new_rule(alt(ways))
            then = Ref(named.name, f"set_bit({_OTHER_BIT})")
            run = seq(self._comma, lists.repeated(other, 1, None), then)
            when = _all([] if is_early else self._has_required)
            ways = [Guarded(_passing(named), "true"), Guarded(run, when)]
        return self._begun(rest, ways)

    def before(self, endings: list[Node], is_limited: bool) -> Node:
        """The list, and then the ending whose index is its number of optional keys.

        It has no more optional keys than that if `is_limited`. Otherwise the last
        ending serves for any more.
        """
        rest, last = self._lists.new_rule(), len(endings) - 1
        ways = self._next_keys(rest, last if is_limited else None)
        for count, ending in enumerate(endings):
            tests = self._count("ge" if count == last else "eq", count)
            closed = self._lists.closed("{}", ending)
            ways.append(guarded(closed, _all([*self._is_whole, *tests])))
        return self._begun(rest, ways)

    def _next_keys(self, rest: Ref, most_optional: int | None) -> list[Node]:
        """An alternative for each named key, which goes on with the rule `rest`."""

        def way(member: Node, change: str, tests: list[str]) -> Node:
            then = Ref(rest.name, change)
            return guarded(seq(self._comma, member, then), _all(tests))

        has_room = [] if most_optional is None else self._count("lt", most_optional)
        ways = [
            way(member, f"incr({self._place})", [f"eq({self._place}, {index})"])
            for index, member in enumerate(self._ordered.values())
        ]
        for members, tests in ((self._needed, []), (self._optional, has_room)):
            for key, member in members.items():
                bit = self._bits[key]
                ways.append(
                    way(member, f"set_bit({bit})", [f"bit_clear({bit})", *tests])
                )
        return ways

    def _count(self, comparison: str, count: int) -> list[str]:
        """The condition on the number of optional keys, unless there are none."""
        if not self._optional:
            return []
        return [f"bit_count_{comparison}([0:{len(self._optional)}], {count})"]

    def _begun(self, rule: Ref, ways: Iterable[Node]) -> Node:
        """The part of a rule that begins `rule`, which gets these alternatives."""
        self._lists.define(rule, alt(ways))
        return Ref(rule.name, "0x0")


def _passing(rule: Ref) -> Ref:
    return Ref(rule.name, "_")


def _all(conditions: list[str]) -> str:
    """The condition that all hold. llguidance's `and` takes only two."""
    if len(conditions) < 2:
        return conditions[0] if conditions else "true"
    half = len(conditions) // 2
    return f"and({_all(conditions[:half])}, {_all(conditions[half:])})"
