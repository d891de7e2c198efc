# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Sets of characters, as sorted ranges of code points with both ends included."""

from collections.abc import Iterable

Ranges = tuple[tuple[int, int], ...]

ALL: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))
"""Surrogates are left out, as no UTF-8 text has them."""


def union(*sets: Iterable[tuple[int, int]]) -> Ranges:
    """The characters in any of the sets, which may be unsorted and may overlap."""
    joined: list[tuple[int, int]] = []
    for low, high in sorted(each for ranges in sets for each in ranges):
        if joined and low <= joined[-1][1] + 1:
            joined[-1] = (joined[-1][0], max(high, joined[-1][1]))
        else:
            joined.append((low, high))
    return tuple(joined)


def complement(ranges: Ranges) -> Ranges:
    """The characters that are not in the set."""
    taken = union(ranges, [(0xD800, 0xDFFF)])
    starts = [0, *(high + 1 for _, high in taken)]
    ends = [*(low - 1 for low, _ in taken), 0x10FFFF]
    return tuple((a, b) for a, b in zip(starts, ends, strict=True) if a <= b)


def difference(ranges: Ranges, removed: Ranges) -> Ranges:
    """The characters of the first set that are not in the second."""
    return complement(union(complement(ranges), removed))


def intersection(first: Ranges, second: Ranges) -> Ranges:
    """The characters that are in both sets."""
    return difference(first, complement(second))


def ranges_of(text: Iterable[str]) -> Ranges:
    """The set of the text's characters."""
    return union((ord(char), ord(char)) for char in set(text))
