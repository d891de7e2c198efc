"""Each batched built-in as a user would write it for one sequence, for `make bench`."""

import torch

NEVER = -torch.inf
Ids = list[int]


class NoRepeatNgram:
    """It keeps an index of the n-grams, so a step does not grow with the output."""

    def __init__(self, size: int) -> None:
        self.size, self.indexed = size, 0
        self.followers: dict[tuple[int, ...], set[int]] = {}

    def __call__(self, output_ids: Ids, logits: torch.Tensor) -> torch.Tensor:
        while self.indexed + self.size <= len(output_ids):
            *stem, last = output_ids[self.indexed : self.indexed + self.size]
            self.followers.setdefault(tuple(stem), set()).add(last)
            self.indexed += 1
        if banned := self.followers.get(tuple(output_ids[self.indexed :])):
            logits[list(banned)] = NEVER
        return logits


class Dry:
    """With the default base and allowed length. `breaking` has the breakers' ids."""

    def __init__(self, multiplier: float, breaking: Ids) -> None:
        self.multiplier, self.breaking = multiplier, set(breaking)

    def __call__(self, prompt: Ids, output: Ids, logits: torch.Tensor) -> torch.Tensor:
        ids, longest = prompt + output, dict[int, int]()
        for at in [at for at, token in enumerate(ids[:-1], 1) if token == ids[-1]]:
            length = 0
            while (
                length < min(at, 20)
                and ids[at - 1 - length] == ids[-1 - length]
                and ids[-1 - length] not in self.breaking
            ):
                length += 1
            if length >= 2 and ids[at] not in self.breaking:
                longest[ids[at]] = max(length, longest.get(ids[at], 0))
        if longest:
            penalties = [self.multiplier * 1.75 ** (n - 2) for n in longest.values()]
            logits[list(longest)] -= logits.new_tensor(penalties).clamp(max=1e4)
        return logits


class TopNSigma:
    def __init__(self, n: float) -> None:
        self.n = n

    def __call__(self, output_ids: Ids, logits: torch.Tensor) -> torch.Tensor:
        sigma = logits[logits.isfinite()].std(correction=0)
        return logits.masked_fill_(logits < logits.max() - self.n * sigma, NEVER)


class Typical:
    def __init__(self, p: float) -> None:
        self.p = p

    def __call__(self, output_ids: Ids, logits: torch.Tensor) -> torch.Tensor:
        logprobs = logits.log_softmax(0)
        probs = logprobs.exp()
        distances = (logprobs - (probs * logprobs).nansum()).abs()
        ordered, ids = distances.sort()
        last = (probs[ids].cumsum(0) < self.p).sum().clamp(max=len(ids) - 1)
        return logits.masked_fill_(distances > ordered[last], NEVER)


class Xtc:
    def __init__(self, probability: float, threshold: float) -> None:
        self.probability, self.threshold = probability, threshold

    def __call__(self, output_ids: Ids, logits: torch.Tensor) -> torch.Tensor:
        if torch.rand(()) >= self.probability:
            return logits
        top = logits[logits.softmax(0) >= self.threshold]
        return logits.masked_fill_(logits > top.min(), NEVER) if len(top) else logits
