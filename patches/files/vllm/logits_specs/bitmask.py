# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Processors that only say which ids are allowed, as one bit per id.

They never see the logits, so they need no copy, and a batch's masks apply together.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

HUGE = 1e30
"""Beyond this a score means "certain" or "never", and scaling it would overflow."""

# For each byte of a mask, the highest score that each of its eight ids may have.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1, bitorder="little")
_CEILINGS = np.where(_BITS, HUGE, -np.inf).astype(np.float32)


class TokenMask:
    past_the_end = b"\0"
    """Some models' logits are wider than their vocabulary, as with LoRA's tokens."""

    def allowed(self, output_ids: Sequence[int]) -> bytes:
        """Lowest bit first. Asking again is harmless."""
        raise NotImplementedError

    def fitted(self, output_ids: Sequence[int], width: int) -> bytes:
        return self.allowed(output_ids).ljust(-(-width // 8), self.past_the_end)

    def __call__(self, output_ids: Sequence[int], logits: torch.Tensor) -> torch.Tensor:
        return keep_bits(logits, self.fitted(output_ids, len(logits)))


def pack(allowed: Any) -> bytes:
    return np.packbits(allowed, bitorder="little").tobytes()


def keep_bits(logits: torch.Tensor, bits: bytes) -> torch.Tensor:
    """Apply one mask to one row, in place."""
    apply_masks(logits[None], [0], [bits])
    return logits


def apply_masks(
    logits: torch.Tensor, rows: list[int], masks: list[bytes]
) -> torch.Tensor:
    """Change `rows` in place. Returns the highest score that each has left."""
    size = -(-logits.shape[1] // 8)
    masks = [bits[:size].ljust(size, b"\0") for bits in masks]
    if logits.is_cpu and logits.dtype == torch.float32:
        return _on_the_host(logits.numpy(), rows, masks)
    return _on_the_device(logits, rows, masks)


def _on_the_host(logits: Any, rows: list[int], masks: list[bytes]) -> torch.Tensor:
    """Row by row, within the processor's cache. `masked_fill_` is not vectorized."""
    peaks = np.empty(len(rows), np.float32)
    for place, (index, bits) in enumerate(zip(rows, masks, strict=True)):
        row = logits[index]
        ceiling = _CEILINGS.take(np.frombuffer(bits, np.uint8), 0).ravel()[: len(row)]
        peaks[place] = peak = np.minimum(row, ceiling, out=row).max()
        if peak != peak:  # NaN survives `minimum`.
            row[ceiling < 0] = -np.inf
            peaks[place] = row.max()
    return torch.from_numpy(peaks)


def _on_the_device(
    logits: torch.Tensor, rows: list[int], masks: list[bytes]
) -> torch.Tensor:
    """One transfer of the packed bits, and a few kernels for any number of rows."""
    joined = torch.frombuffer(bytearray().join(masks), dtype=torch.uint8)
    packed = joined.to(logits.device).view(len(rows), -1, 1)
    shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
    banned = ((packed >> shifts) & 1 == 0).flatten(1)[:, : logits.shape[1]]
    index = torch.tensor(rows, device=logits.device)
    block = logits[index].masked_fill_(banned, -torch.inf)
    logits[index] = block.clamp_(max=min(HUGE, torch.finfo(block.dtype).max))
    return block.amax(1)
