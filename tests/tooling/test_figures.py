"""When `make bench` measures again, and what it then counts."""

import pytest

from vllm_patches.checks.bench.figures import Figure, settled

AROUND, ABOVE, BELOW = [0.97, 0.98, 0.98, 1.0, 1.01], [1.0] * 5, [0.9] * 5


@pytest.mark.parametrize(
    ("runs", "met"),
    [
        ([ABOVE], True),
        ([BELOW], False),
        ([AROUND, ABOVE], True),
        ([AROUND, BELOW], False),
        ([AROUND, AROUND, AROUND], False),
    ],
)
def test_only_a_miss_within_the_noise_gets_more_rounds(runs, met):
    left = iter(runs)

    def measure():
        yield Figure("", "", [(ours, 1) for ours in next(left)], "tokens/s", speed=0.99)

    (figure,) = settled(measure)
    assert figure.ratios == [ratio for run in runs for ratio in run]
    assert figure.met == met
