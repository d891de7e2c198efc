# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Hashes of runs of tokens, with which runs of any length compare in one operation.

A run's hash is its ids as the digits of a number, modulo 2**64. Runs that differ share
one by a chance near 2**-64, unless they were made for it and have hundreds of tokens.
"""

from collections.abc import Iterable

import torch

from .runtime.layout import as_int64

_BASE = 0x9E3779B97F4A7C15


def weight(length: int) -> int:
    """The factor by which a run's hash grows if so many tokens are appended."""
    return as_int64(pow(_BASE, length, 1 << 64))


def hash_of(ids: Iterable[int]) -> int:
    """The hash of one run."""
    total = 0
    for token_id in ids:
        total = as_int64(total * _BASE + token_id)
    return total


def prefix_hashes(tokens: torch.Tensor) -> torch.Tensor:
    """One column more than `tokens`: in column `k`, the hash of the first `k`."""
    width = tokens.shape[1]
    up, down = (tokens.new_full((width,), weight(n)).cumprod(0) for n in (1, -1))
    return torch.nn.functional.pad((tokens * down).cumsum(1).mul_(up), (1, 0))


def run_hashes(prefixes: torch.Tensor, length: int) -> torch.Tensor:
    """In column `k`, the hash of the `length` tokens before token `k`, or of all."""
    runs = prefixes.clone()
    runs[:, length:].sub_(prefixes[:, :-length], alpha=weight(length))
    return runs
