# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Counts the texts of a part of a grammar, as far as that is quick."""

from collections import deque

from ..memos import memo
from .dead_ends import byte_matcher
from .neighbours import members
from .nodes import NOTHING, Node
from .writer import write_grammar

_MOST_TEXTS, _MOST_MASKS = 2048, 128
"""Where the count stops, once it has reached what is wanted."""


def count_texts(part: Node, wanted: int = 0) -> int:
    """A number of texts that surely match the part, which must use no rule.

    It is below `wanted` only if no more texts match.
    """
    return 0 if part is NOTHING else _count(write_grammar({"start": part}), wanted)


@memo
def _count(grammar: str, wanted: int) -> int:
    """`count_texts`' result. Each beginning that is waiting stands for one text."""
    count, num_masks, waiting = 1, 0, deque([(byte_matcher(grammar), b"")])
    while waiting and (
        count < wanted or (count < _MOST_TEXTS and num_masks < _MOST_MASKS)
    ):
        num_masks += 1
        before, last = waiting.popleft()
        matcher = before.deep_copy()
        matcher.consume_tokens(list(last))
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        count += (0 if matcher.is_error() else allowed.bit_count()) - 1
        waiting += ((matcher, bytes([i])) for i in members(allowed) if i < 256)
    return count
