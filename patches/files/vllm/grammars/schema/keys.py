# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The keys that an object of one shape may have."""

from collections.abc import Iterator

from ..language.dead_ends import unless_empty
from ..language.nodes import NOTHING, Node, alt, both
from ..regex_reader import containing_a_match
from . import strings
from .algebra import Algebra
from .lists import TooManyStates
from .shapes import Goal, Shape, with_pattern

_MOST_KINDS_OF_KEYS = 256

Kinds = list[tuple[Shape, Goal]]
"""Sets of keys that no keyword names, each with the goal of its values."""
_Tests = set[tuple[str, bool]]
"""The patterns that some keys match, and those that they miss."""


class Keys:
    """With `is_closed`, the object has only the keys that its schemas declare."""

    def __init__(self, shape: Shape, is_closed: bool, algebra: Algebra) -> None:
        self._shape, self._algebra = shape, algebra
        self.named = list(shape.named_keys())
        is_closed = is_closed and not shape.constant
        self._declared = _declared_keys(shape) if is_closed else None

    def allows(self, key: str) -> bool:
        """Whether this named key may be written."""
        shape = self._shape
        is_declared = self._declared is None or key in self._declared
        if not (is_declared or any(rule.covers(key) for rule in shape.rules)):
            return False
        return not shape.key_names or self._algebra.accepts(shape.key_names, key)

    def unnamed(self, key_goal: Goal = (), value_goal: Goal = ()) -> Kinds:
        """The unnamed keys that satisfy `key_goal`, split by the patterns they match.

        Each set comes with the goal of its values, which includes `value_goal`. Raises
        `TooManyStates`.
        """
        shape, algebra = self._shape, self._algebra
        patterns = dict.fromkeys(p for rule in shape.rules for p, _ in rule.patterns)
        for_all = (*value_goal, *(r.value for r in shape.rules if not r.patterns))
        if (self._declared is not None and not patterns) or not algebra.shapes_of(
            for_all
        ):
            return []
        if not (patterns or shape.key_names or key_goal):
            return [(Shape("string", not_values=tuple(self.named)), for_all)]
        names = set(self.named)
        kinds: list[tuple[Shape, _Tests]] = []
        for key in algebra.shapes_of((*shape.key_names, *key_goal)):
            if key.kind == "string" and key.values is not None:
                left = tuple(name for name in key.values if name not in names)
                kinds.append((key._replace(values=left), set()))
            elif key.kind == "string":
                unnamed = key._replace(not_values=(*key.not_values, *self.named))
                kinds.append((unnamed, set()))
        earlier: Node = NOTHING
        for pattern in patterns:
            matches = containing_a_match(pattern, True)
            is_apart = unless_empty(both([matches, earlier])) is NOTHING
            earlier = alt([earlier, matches])
            kinds = [
                part for kind in kinds for part in _divided(*kind, pattern, is_apart)
            ]
            if len(kinds) > _MOST_KINDS_OF_KEYS:
                raise TooManyStates
        found = []
        for key, tests in kinds:
            values = [r.value for r in shape.rules if tests.issuperset(r.patterns)]
            if values or self._declared is None:
                found.append((key, (*values, *value_goal)))
        return found


def is_strict(shape: Shape) -> bool:
    """Whether xgrammar's reading allows the shape only its declared keys."""
    return any(schema.strictness.has_no_other_keys for schema in shape.included)


def _divided(
    key: Shape, tests: _Tests, pattern: str, is_apart: bool
) -> Iterator[tuple[Shape, _Tests]]:
    """The keys that match the pattern and those that miss it, where there are any.

    `is_apart` says that no key matches both this pattern and an earlier one. The
    regexes can then be smaller.
    """
    if is_apart and any(is_wanted for _, is_wanted in tests):
        yield key, tests | {(pattern, False)}
        return
    left = tuple(each for each in key.patterns if each not in tests)
    matching = key._replace(patterns=left) if is_apart else key
    for part, is_wanted in ((matching, True), (key, False)):
        if (
            strings.contents(part := with_pattern(part, pattern, is_wanted))
            is not NOTHING
        ):
            yield part, tests | {(pattern, is_wanted)}


def _declared_keys(shape: Shape) -> set[str]:
    """The keys that the shape's schemas declare by name."""
    declared = {key for pair in shape.needs for key in pair[1:]}
    for each in (schema.keywords for schema in shape.included):
        declared.update(each.get("properties", ()), each.get("required", ()))
    return declared
