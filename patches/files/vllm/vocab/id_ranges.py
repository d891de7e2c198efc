# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Token ids in messages."""

from collections.abc import Iterable

_MOST_RANGES_SHOWN = 8


def format_ids(ids: Iterable[int]) -> str:
    """The ids as text, such as `990-1009, 1020`, cut off after a few ranges."""
    runs: list[list[int]] = []
    for i in sorted(ids):
        if runs and runs[-1][1] == i - 1:
            runs[-1][1] = i
        else:
            runs.append([i, i])
    shown = [str(a) if a == b else f"{a}-{b}" for a, b in runs[:_MOST_RANGES_SHOWN]]
    if len(runs) > _MOST_RANGES_SHOWN:
        shown.append("...")
    return ", ".join(shown)
