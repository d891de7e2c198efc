# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`top_n_sigma`, `typical` and `xtc`, which drop tokens by their scores alone.

Each keeps at least one of the tokens that were left.
"""

import math

import torch

from vllm.constraints.masks.bitmask import MAX_SCORE
from vllm.constraints.vocabulary import Vocabulary

from ..batched import Batch, BatchedProcessor
from ..ranges import Range
from . import Builtin

_BITS = 12
"""`typical` sorts tokens into 2**12 bins, and those of one bin into as many again."""
_STEPS_PER_NAT = 1 << 19
"""About what float32 resolves there. Distances past 32 nats count as equal."""
_WHOLE_MASS = 1 << 40
"""It adds probabilities as integers, whose sum is the same in any order of adding."""


class TopNSigma(BatchedProcessor):
    """Keeps the scores within `n` standard deviations of the highest."""

    RANGES = {"n": Range()}

    def __init__(self, vocabulary: Vocabulary, /, n: float) -> None:
        self.n = n if self.RANGES["n"].check("n", n) > 0 else math.inf

    @classmethod
    def process(cls, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        is_left = (logits > -MAX_SCORE).to(logits.dtype)
        count = is_left.sum(1, keepdim=True)
        scores = torch.threshold(logits, -MAX_SCORE, 0)
        scores.sub_(scores.sum(1, keepdim=True) / count).mul_(is_left)
        sigma = (scores.square_().sum(1, keepdim=True) / count).sqrt_()
        least = logits.amax(1, keepdim=True) - batch.column("n") * sigma
        return logits.masked_fill_(logits < least, -torch.inf)


class Typical(BatchedProcessor):
    """Keeps the tokens whose surprise is nearest to the entropy, up to a mass of `p`.

    Tokens that are as near as the last one needed stay too.
    """

    RANGES = {"p": Range(0)}

    def __init__(self, vocabulary: Vocabulary, /, p: float) -> None:
        self.p = min(self.RANGES["p"].check("p", p), 1)

    @classmethod
    def process(cls, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        # A row without a token has NaN here, which must not become an index.
        logprobs = logits.log_softmax(1).nan_to_num_(-MAX_SCORE, neginf=-MAX_SCORE)
        probs = logprobs.exp()
        entropy = -(probs * logprobs).sum(1, keepdim=True)
        distances = logprobs.add_(entropy).abs_().mul_(_STEPS_PER_NAT)
        steps = distances.clamp_(max=(1 << 2 * _BITS) - 1).long()
        masses = probs.mul_(_WHOLE_MASS).long()
        del logprobs, distances, probs

        # Two histograms find the distance at which the mass is reached. A sort would
        # take several times as long.
        p, bins = batch.column("p"), steps >> _BITS
        sums = _running_sums(bins, masses)
        wanted = (sums[:, -1:] * p).long().clamp_(min=1).minimum(sums[:, -1:])
        is_short = sums < wanted
        coarse = is_short.sum(1, keepdim=True)
        wanted -= (sums * is_short).amax(1, keepdim=True)
        masses.masked_fill_(bins != coarse, 0)
        torch.bitwise_and(steps, (1 << _BITS) - 1, out=bins)
        fine = (_running_sums(bins, masses) < wanted).sum(1, keepdim=True)
        farthest = ((coarse << _BITS) + fine).masked_fill_(p >= 1, 1 << 2 * _BITS)
        return logits.masked_fill_(steps > farthest, -torch.inf)


def _running_sums(bins: torch.Tensor, masses: torch.Tensor) -> torch.Tensor:
    """For each bin, the mass in it and in those before it."""
    empty = masses.new_zeros(len(bins), 1 << _BITS)
    return empty.scatter_add_(1, bins, masses).cumsum(1)


class Xtc(BatchedProcessor):
    """At times drops the tokens of `threshold` or more, but the least likely one."""

    RANGES = {"probability": Range(0, 1), "threshold": Range(0, 1)}

    def __init__(
        self, vocabulary: Vocabulary, /, probability: float, threshold: float = 0.1
    ) -> None:
        self.probability = self.RANGES["probability"].check("probability", probability)
        self.threshold = self.RANGES["threshold"].check("threshold", threshold)

    @classmethod
    def process(cls, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        is_spared = batch.random() >= batch.column("probability")
        threshold = batch.column("threshold").masked_fill_(is_spared, 2)
        threshold.clamp_(min=torch.finfo(torch.float32).tiny)  # Masked ids never count.
        probs = logits.softmax(1)
        # Lifting the others past 1 is several times as fast as masking them.
        lifted = torch.lt(probs, threshold, out=torch.empty_like(probs)).add_(probs)
        return logits.masked_fill_(probs > lifted.amin(1, keepdim=True), -torch.inf)


BUILTINS = {
    "top_n_sigma": Builtin(TopNSigma, "sampler"),
    "typical": Builtin(Typical, "sampler"),
    "xtc": Builtin(Xtc, "sampler"),
}
