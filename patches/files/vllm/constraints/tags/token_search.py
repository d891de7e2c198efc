# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Finds a vocabulary's tokens by their text, for the masks of a tag's envelope."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate

import numpy as np
import numpy.typing as npt

from vllm.grammars.tags.envelope import Stops
from vllm.vocab.token_table import TokenTable

from ..masks.mask_budget import stop_if_overrun

Ids = npt.NDArray[np.int64]
Flags = npt.NDArray[np.bool_]
"""For each id, whether it is allowed."""


class TokenSearch:
    """One vocabulary's. It is thread-safe."""

    def __init__(self, table: TokenTable) -> None:
        self.table = table
        self.texts = list(table.texts)
        """Each id's bytes. A control token, but for an EOS, has those of its name."""
        for name, token_id in table.named_ids.items():
            if not self.texts[token_id] and token_id not in table.eos_ids:
                self.texts[token_id] = name.encode()
        self.control_ids = [i for i in table.named_ids.values() if not table.texts[i]]
        order = sorted(
            filter(self.texts.__getitem__, range(len(self.texts))),
            key=self.texts.__getitem__,
        )
        self._order, self._sorted = np.array(order), [self.texts[i] for i in order]
        self._joined = b"".join(self.texts)
        self._ends = list(accumulate(map(len, self.texts)))
        self._ids = {text: i for i, text in enumerate(table.texts) if text}
        self._longest = max(map(len, self.texts))
        self.containing = lru_cache(1024)(self._containing)
        self._containing_any = lru_cache(64)(self._find_containing_any)

    def no_flags(self) -> Flags:
        """Flags that allow nothing, with the padding of a bitmask."""
        return np.zeros(len(self.texts) + -len(self.texts) % 32, np.bool_)

    def beginning_with(self, start: bytes) -> Ids:
        """The ids whose text begins so, sorted by their text."""
        first = bisect_left(self._sorted, start)
        size = len(start)
        last = bisect_right(self._sorted, start, first, key=lambda text: text[:size])
        return self._order[first:last]

    def completing(self, stops: Stops, before: bytes, start: bytes = b"") -> set[int]:
        """The ids that begin with `start`, and complete a stop after that.

        `before` is the text so far, `start` included. There may be a few ids too many.
        """
        found = set(self._containing_any(stops.texts, start))
        for rest in stops.rests(before):
            found.update(self.beginning_with(start + rest).tolist())
        return found

    def spell(self, text: bytes) -> list[int] | None:
        """Some ids whose texts make up this one, or None if none are found."""
        ids = []
        while text:
            size = min(len(text), self._longest)
            while size and text[:size] not in self._ids:
                size -= 1
            if not size:
                return None
            ids.append(self._ids[text[:size]])
            text = text[size:]
        return ids

    def _find_containing_any(self, texts: tuple[bytes, ...], start: bytes) -> list[int]:
        """The ids that begin with `start`, and have one of the texts."""
        if not start:
            return [i for text in texts for i in self.containing(text)]
        return [
            i
            for i in self._containing_any(texts, b"")
            if self.texts[i].startswith(start)
        ]

    def _containing(self, text: bytes) -> list[int]:
        stop_if_overrun()
        found, at = [], self._joined.find(text)
        while at >= 0:
            token_id = bisect_right(self._ends, at)
            if text in self.texts[token_id]:
                found.append(token_id)
            at = self._joined.find(text, self._ends[token_id])
        return found


def packed(flags: Flags) -> bytes:
    """The flags as a bitmask."""
    return np.packbits(flags, bitorder="little").tobytes()


def unpacked(bits: bytes) -> Flags:
    """The bitmask as flags."""
    return np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little").view(bool)


def either(masks: Iterable[bytes | bytearray]) -> bytes | bytearray:
    """The bitmask of the ids that any of these allows."""
    found, *others = masks
    for other in others:
        found = (
            np.frombuffer(found, np.uint8) | np.frombuffer(other, np.uint8)
        ).tobytes()
    return found


def has(bits: bytes | bytearray, token_id: int) -> bool:
    """Whether the bitmask allows the id."""
    return bool(bits[token_id >> 3] >> (token_id & 7) & 1)
