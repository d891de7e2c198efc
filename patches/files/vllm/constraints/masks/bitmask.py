# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Processors that only say which ids are allowed, as one bit per id.

They never see the logits, so they need no copy, and a batch's masks apply together.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

import numpy as np
import numpy.typing as npt
import torch

MAX_SCORE = 1e30
"""Beyond this a score means "certain" or "never", and scaling it would overflow."""
_SCORES_AT_ONCE = 8 << 20
"""How many scores are masked at once on a device. Each takes about 7 bytes of scratch
memory, which memory profiling does not count.
"""

# For each byte of a mask, the highest score that each of its eight ids may have.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1, bitorder="little")
_CEILINGS = np.where(_BITS, MAX_SCORE, -np.inf).astype(np.float32)


class TokenMask(ABC):
    """One sequence's processor, which gives the allowed ids as a bitmask.

    Id `i` is allowed if bit `i % 8` of byte `i // 8` is set.
    """

    padding_byte = b"\0"
    """The bits of ids past a bitmask's end. Logits can be wider than the vocabulary,
    as with LoRA's tokens."""

    @abstractmethod
    def next_token_bitmask(self, output_ids: Sequence[int]) -> bytes:
        """The ids that may follow `output_ids`, the sequence's whole output so far.

        The output only grows between calls, and the same output gives the same bits.
        """

    def padded_bitmask(self, output_ids: Sequence[int], width: int) -> bytes:
        """`next_token_bitmask`, extended to cover at least `width` ids."""
        bits = self.next_token_bitmask(output_ids)
        return bits.ljust(cdiv(width, 8), self.padding_byte)

    def __call__(self, output_ids: Sequence[int], logits: torch.Tensor) -> torch.Tensor:
        return apply_mask(logits, self.padded_bitmask(output_ids, len(logits)))


def cdiv(dividend: int, divisor: int) -> int:
    """The quotient, rounded up."""
    return (dividend + divisor - 1) // divisor


def pack_bitmask(allowed: npt.NDArray[np.bool_]) -> bytes:
    """The bitmask for an array that says of each id whether it is allowed."""
    return np.packbits(allowed, bitorder="little").tobytes()


def bitmask_without(ids: Collection[int]) -> bytes:
    """A bitmask that allows all but `ids`. It ends with the byte of the highest."""
    bits = bytearray(b"\xff") * (max(ids, default=0) // 8 + 1)
    for i in ids:
        bits[i >> 3] &= ~(1 << (i & 7))
    return bytes(bits)


def first_banned_id(bits: bytes) -> int:
    """The lowest id that the bitmask bans. If none, the first id past its end."""
    rest = bits.lstrip(b"\xff")
    byte = rest[0] if rest else 0
    return 8 * (len(bits) - len(rest)) + next(i for i in range(8) if not byte >> i & 1)


def mark_empty_rows(logits: torch.Tensor, markers: torch.Tensor) -> None:
    """Make each row in which no token is left sample its id in `markers`.

    A marker of -1 leaves its row alone. Whoever reads the sampled token thus learns
    that the row was empty, and nothing waits for the device.
    """
    marked = (logits.amax(1) <= -MAX_SCORE) & (markers >= 0)
    index = markers.clamp(min=0)[:, None]
    logits.scatter_(1, index, logits.gather(1, index).masked_fill_(marked[:, None], 0))


def apply_mask(logits: torch.Tensor, bits: bytes) -> torch.Tensor:
    """One row of logits, with the mask applied in place."""
    apply_masks(logits[None], [0], [bits])
    return logits


def apply_masks(
    logits: torch.Tensor, rows: list[int], masks: list[bytes]
) -> torch.Tensor:
    """The highest score left in each of `rows`, after masking them in place."""
    size = cdiv(logits.shape[1], 8)
    masks = [bits[:size].ljust(size, b"\0") for bits in masks]
    if logits.is_cpu and logits.dtype == torch.float32:
        return _on_the_host(logits.numpy(), rows, masks)
    count = cdiv(_SCORES_AT_ONCE, logits.shape[1])
    parts = (slice(start, start + count) for start in range(0, len(rows), count))
    return torch.cat([_on_the_device(logits, rows[p], masks[p]) for p in parts])


def _on_the_host(
    logits: npt.NDArray[np.float32], rows: list[int], masks: list[bytes]
) -> torch.Tensor:
    """`apply_masks` for CPU logits: row by row, to stay within the CPU's cache.

    It uses NumPy, as `masked_fill_` is not vectorized.
    """
    peaks = np.empty(len(rows), np.float32)
    for place, (index, bits) in enumerate(zip(rows, masks, strict=True)):
        row = logits[index]
        ceiling = _CEILINGS.take(np.frombuffer(bits, np.uint8), 0).ravel()[: len(row)]
        peaks[place] = peak = np.minimum(row, ceiling, out=row).max()
        if math.isnan(peak):  # NaN survives `minimum`.
            row[ceiling < 0] = -np.inf
            peaks[place] = row.max()
    return torch.from_numpy(peaks)


def _on_the_device(
    logits: torch.Tensor, rows: list[int], masks: list[bytes]
) -> torch.Tensor:
    """`apply_masks` with one transfer of the bits, and a few kernels for all rows."""
    joined = torch.frombuffer(bytearray().join(masks), dtype=torch.uint8)
    packed = joined.to(logits.device).view(len(rows), -1, 1)
    shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
    banned = ((packed >> shifts) & 1 == 0).flatten(1)[:, : logits.shape[1]]
    index = torch.tensor(rows, device=logits.device)
    block = logits[index].masked_fill_(banned, -torch.inf)
    logits[index] = block.clamp_(max=min(MAX_SCORE, torch.finfo(block.dtype).max))
    return block.amax(1)
