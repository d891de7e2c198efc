# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`dry`, which penalizes a token the more, the longer the repeat that it continues."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import torch
from cachetools import LRUCache

from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.vocabulary import Vocabulary
from vllm.constraints.waiting import Check

from ..batched import Batch, BatchedProcessor
from ..breakers import MAX_TAIL, BreakerSearch, find_breaks
from ..ranges import LONGEST, Range
from ..run_hashes import prefix_hashes, run_hashes
from . import Builtin, Spent

DEFAULT_BREAKERS = ["\n", ":", '"', "*"]
MAX_BREAKERS, MAX_BREAKER_LENGTH = 256, 256
_LOG_MAX_PENALTY = math.log(1e4)
"""It rules a token out at any usual temperature, and yet float32 still tells apart the
scores of tokens that all have it."""
_UNIQUE = -2
"""No sequence has this id, so no repeat reaches past it."""


class Dry(BatchedProcessor):
    """A token that would continue a repeat of `length >= allowed_length` tokens loses
    `multiplier * base ** (length - allowed_length)`.

    A repeat lies in the last `window` tokens of the prompt and the output, and after
    the last breaker. A token that has a breaker loses nothing.
    """

    RANGES = {
        "multiplier": Range(0),
        "base": Range(1),
        "allowed_length": Range(0, is_whole=True),
        "window": Range(-1, is_whole=True),
    }

    def __init__(
        self,
        vocabulary: Vocabulary,
        /,
        multiplier: float,
        base: float = 1.75,
        allowed_length: int = 2,
        sequence_breakers: list[str] = DEFAULT_BREAKERS,
        window: int | None = None,
    ) -> None:
        window = -1 if window is None else window
        given = multiplier, base, allowed_length, window
        for (name, allowed), value in zip(self.RANGES.items(), given, strict=True):
            allowed.check(name, value)
        self.breakers = check_breakers("sequence_breakers", sequence_breakers)
        self.allowed_length = min(int(allowed_length), LONGEST)
        self.window = LONGEST if window < 0 else min(int(window), LONGEST)
        self.log_multiplier = math.log(multiplier) if multiplier else -math.inf
        self.log_base = math.log(base)
        growth = max(0, _LOG_MAX_PENALTY - self.log_multiplier)
        further = growth / self.log_base if multiplier and self.log_base else 0
        self.longest = self.allowed_length + math.ceil(further)
        """A longer repeat loses no more."""
        self._vocabulary = vocabulary

    @cached_property
    def prepared(self) -> bytes:
        """Its breakers, packed. Admission sets this, so that no step has to."""
        if not self.breakers:
            return b""
        return BreakerSearch(self._vocabulary).pack(self.breakers)

    @classmethod
    def process(cls, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        own: list[Dry] = batch.processors
        count = min(batch.max_length, max(1, *(each.window for each in own)))
        longest = min(count, max(1, *(each.longest for each in own)))
        padded = batch.last_tokens(1 + MAX_TAIL + count)
        padded[:, 0] = _UNIQUE
        tokens, width = padded[:, -count:], logits.shape[1]
        known = batch.lengths.minimum(batch.column("window", torch.int64))
        # For each token, how many of the window's come before it.
        earlier = torch.arange(-count, 0, device=batch.device) + known

        lengths = _repeat_lengths(padded, count, longest).minimum(earlier)
        packed = [each.prepared for each in own]
        breaks, ends = find_breaks(batch, packed, padded, width, longest)
        since = torch.arange(longest - 1, -1, -1, device=batch.device)
        unbroken = torch.where(ends, since, LONGEST).amin(1, keepdim=True)
        excess = lengths.clamp_(max=unbroken).sub_(
            batch.column("allowed_length", torch.int64)
        )

        ids = tokens.clamp(0, width - 1)
        is_free = (excess < 0) | (earlier < 1) | breaks[:, -count:] | (ids != tokens)
        logs = (excess * batch.column("log_base")).add_(batch.column("log_multiplier"))
        penalties = logs.clamp_(max=_LOG_MAX_PENALTY).exp_().masked_fill_(is_free, 0)
        scores = logits.gather(1, ids).sub_(penalties)
        return logits.scatter_reduce_(1, ids, scores, "amin")


def _repeat_lengths(tokens: torch.Tensor, count: int, longest: int) -> torch.Tensor:
    """For each of the last `count` tokens, how many before it equal the latest ones.

    A binary search finds them, up to `longest` at least. It stays within a row, whose
    first token must be `_UNIQUE`.
    """
    prefixes, total = prefix_hashes(tokens), tokens.shape[1]
    at = torch.arange(total - count, total, device=tokens.device).repeat(len(tokens), 1)
    latest = torch.full_like(at, total)
    for length in (1 << n for n in reversed(range(longest.bit_length()))):
        runs = run_hashes(prefixes, length)
        equal = runs.gather(1, at).eq_(runs.gather(1, latest))
        at.sub_(equal, alpha=length)
        latest.sub_(equal, alpha=length)
    return total - latest


def check_breakers(name: str, value: object) -> tuple[str, ...]:
    """The distinct breakers that are not empty. Raises `LogitsSpecError`."""
    if not (
        isinstance(value, list | tuple)
        and len(value) <= MAX_BREAKERS
        and all(isinstance(s, str) and len(s) <= MAX_BREAKER_LENGTH for s in value)
    ):
        raise LogitsSpecError(
            f"{name} must be a list of at most {MAX_BREAKERS} strings, each of at most "
            f"{MAX_BREAKER_LENGTH} characters"
        )
    return tuple(sorted(set(value) - {""}))


class BreakerChecker:
    """Packs each distinct set of breakers once, on a thread of its own."""

    def __init__(self, vocabulary: Vocabulary, model_name: str) -> None:
        self._vocabulary = vocabulary
        self._thread = ThreadPoolExecutor(1, "dry_breakers")
        # Small ones count as 64 KiB, to bound their number.
        self._packed: LRUCache[tuple[str, ...], bytes] = LRUCache(
            32 << 20, getsizeof=lambda packed: max(len(packed), 64 << 10)
        )
        self._lock = threading.Lock()

    def check(self, processor: object, spent: Spent) -> Check[bytes]:
        """A check that gives the processor's packed breakers."""
        assert isinstance(processor, Dry)
        if not processor.breakers:
            return b""
        if packed := self._known(processor.breakers):
            return packed
        packing = self._thread.submit(self._pack, processor.breakers)
        try:
            yield packing
        finally:
            packing.cancel()  # If its client has left.
        return packing.result()

    @cached_property
    def _search(self) -> BreakerSearch:
        return BreakerSearch(self._vocabulary)

    def _known(self, breakers: tuple[str, ...]) -> bytes | None:
        with self._lock:
            return self._packed.get(breakers)

    def _pack(self, breakers: tuple[str, ...]) -> bytes:
        packed = self._known(breakers) or self._search.pack(breakers)
        with self._lock:
            self._packed[breakers] = packed
        return packed


BUILTINS = {"dry": Builtin(Dry, "sampler", BreakerChecker)}
