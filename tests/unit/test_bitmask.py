import random

import pytest
import torch

from vllm.constraints.masks.bitmask import apply_masks

SCORES = [0.0, -2.0, 3.0, torch.inf, -torch.inf, torch.nan]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_masks_against_their_definition(device, dtype):
    """float64 takes the path of a GPU. Masks may be wider or narrower than logits."""
    rng = random.Random(0)
    for _ in range(200):
        width = rng.randint(1, 40)
        logits = torch.tensor(rng.choices(SCORES, k=3 * width), dtype=dtype)
        logits = logits.view(3, width)
        rows = rng.sample(range(3), rng.randint(1, 3))
        masks = {row: rng.randbytes(rng.randint(0, 7)) for row in rows}
        expected, logits = logits.clone(), logits.to(device)
        for row, bits in masks.items():
            for i in range(width):
                kept = int.from_bytes(bits, "little") >> i & 1
                score = expected[row, i].clamp(max=1e30)
                expected[row, i] = score if kept else -torch.inf
        peaks = apply_masks(logits, rows, list(masks.values()))
        torch.testing.assert_close(logits.cpu(), expected, equal_nan=True)
        torch.testing.assert_close(peaks.cpu(), expected[rows].amax(1), equal_nan=True)
