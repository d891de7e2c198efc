# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Finds DRY's sequence breakers: first in the vocabulary, and then in sequences.

A token *breaks* if its text has a breaker. A breaker may also begin at the end of a
token, its *head*, and go on in the tokens that the rest encodes to, its *tail*.
"""

import re
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from cachetools import LRUCache, cached

from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.vocabulary import Vocabulary

from .batched import Batch
from .run_hashes import hash_of, prefix_hashes, run_hashes, weight
from .runtime.layout import to_device

MAX_TAIL = 20
"""A longer tail is known by its first tokens."""
_END = b"\xff"
"""Parts tokens' texts. UTF-8 never has it."""
_HEAD = 1 << 32
"""Added to a head's number, so that it is no token's id."""
_KEY_BITS = 52
"""The bits of a hash that are kept. The others number a batch's sets of breakers."""
_MAX_CUTS, _MAX_KEYS = 1 << 12, 1 << 16
"""Of one set of breakers. They bound the time to pack it, and its size."""
_TOO_MANY = "the breakers can span tokens in too many ways. Give fewer or shorter ones"


class BreakerSearch:
    """Reads one vocabulary, for one thread at a time. Raises `LogitsSpecError`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        names = {i: name.encode() for name, i in vocabulary.table.named_ids.items()}
        texts = vocabulary.table.texts
        self._texts = [text or names.get(i, b"") for i, text in enumerate(texts)]
        self._joined = _END.join([*self._texts, b""])
        self._ends = np.cumsum([len(text) + 1 for text in self._texts])
        self._vocabulary = vocabulary

    def pack(self, breakers: Sequence[str]) -> bytes:
        """All that a worker needs to find these breakers, as `find_breaks` takes it.

        Each token has a *mark*: 1 if it breaks, plus twice the number of the longest
        beginning of a breaker that it ends with. A *key* hashes a number and a tail.
        """
        cuts = list(islice(self._cuts(breakers), _MAX_CUTS + 1))
        if len(cuts) > _MAX_CUTS:
            raise LogitsSpecError(_TOO_MANY)
        tails: defaultdict[bytes, set[tuple[int, ...]]] = defaultdict(set)
        for start, rest in cuts:
            tails[start].update(self._tails(rest))
        marks = np.zeros(len(self._texts), np.int16)
        keys, lengths = set[int](), set[int]()
        for number, start in enumerate(sorted(tails, key=len), 1):
            if not len(heads := self._ids_with(start + _END)):
                continue
            marks[heads] = 2 * number
            for n in range(len(start)):
                for tail in tails.get(start[n:], ()):
                    keys.add(hash_of([_HEAD + number, *tail]) % (1 << _KEY_BITS))
                    lengths.add(len(tail))
            if len(keys) > _MAX_KEYS:
                raise LogitsSpecError(_TOO_MANY)
        for breaker in map(str.encode, breakers):
            marks[self._ids_with(breaker)] |= 1
        parts = [len(lengths), len(keys)], sorted(lengths), sorted(keys)
        head = np.array([number for part in parts for number in part], np.int64)
        return zlib.compress(head.tobytes() + marks.tobytes(), 1)

    def _cuts(self, breakers: Sequence[str]) -> Iterator[tuple[bytes, bytes]]:
        """Each beginning of a breaker that some token has, and the rest."""
        for breaker in map(str.encode, breakers):
            for cut in range(1, len(breaker)):
                if breaker[:cut] not in self._joined:
                    break
                yield breaker[:cut], breaker[cut:]

    def _ids_with(self, text: bytes) -> npt.NDArray[np.intp]:
        found = [match.start() for match in re.finditer(re.escape(text), self._joined)]
        return np.searchsorted(self._ends, found, side="right")

    def _tails(self, rest: bytes) -> Iterator[tuple[int, ...]]:
        """The tokens for this text when it follows other text, if it has any."""
        whole = rest.lstrip(bytes(range(0x80, 0xC0)))  # It may begin in a character.
        ids: list[int] = []
        with suppress(ValueError):
            ids = [
                self._texts.index(bytes([b])) for b in rest[: len(rest) - len(whole)]
            ]
        # Some tokenizers put a space before a text, so it is also tried after another.
        for before in ("", "\n"):
            tokenizer = self._vocabulary.tokenizer
            own = tokenizer.encode(before + whole.decode(), add_special_tokens=False)
            own = [i for i in own if i < len(self._texts)]
            for start in range(min(len(own), 2) + 1):
                tail = (*ids, *own[start:])
                if b"".join(self._texts[i] for i in tail) == rest:
                    yield tail[:MAX_TAIL]


class _Table(NamedTuple):
    marks: torch.Tensor
    keys: torch.Tensor
    tail_lengths: list[int]


def _size_of(table: _Table) -> int:
    """Small ones count as 64 KiB, to bound their number."""
    return max(64 << 10, 2 * len(table.marks) + 8 * len(table.keys))


# It holds hundreds, as each request in a batch may have breakers of its own.
@cached(LRUCache(128 << 20, _size_of), lock=threading.Lock())
def _unpack(packed: bytes, width: int, device: torch.device) -> _Table:
    """The table, with marks for `width` ids and a last one for all other ids."""
    data = zlib.decompress(packed) if packed else bytes(16)
    num_lengths, num_keys = np.frombuffer(data, np.int64, 2)
    head = np.frombuffer(data, np.int64, 2 + num_lengths + num_keys)
    known = np.frombuffer(data, np.int16, offset=head.nbytes)[:width]
    marks = np.pad(known, (0, width + 1 - len(known)))
    return _Table(
        to_device(marks, torch.int16, device),
        to_device(head[2 + num_lengths :].copy(), torch.int64, device),
        head[2 : 2 + num_lengths].tolist(),
    )


def find_breaks(
    batch: Batch, packed: Sequence[bytes], tokens: torch.Tensor, width: int, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Which of `tokens` break, and at which of the last `count` a breaker ends.

    `packed` has each row's breakers, or is empty for a row without any. There must be
    `MAX_TAIL` more tokens than `count`.
    """
    numbers = {each: n for n, each in enumerate(dict.fromkeys(packed))}
    tables = [_unpack(each, width, batch.device) for each in numbers]
    which = batch.to_device([[numbers[each]] for each in packed], torch.int64)
    all_marks = torch.cat([t.marks for t in tables]) if tables[1:] else tables[0].marks
    at = tokens.clamp(-1, width).remainder_(width + 1).add_(which * (width + 1))
    marks = all_marks.take(at)
    breaks = (marks & 1).bool()
    ends = breaks[:, -count:].clone()
    if lengths := {length for table in tables for length in table.tail_lengths}:
        keys = torch.cat([t.keys + (n << _KEY_BITS) for n, t in enumerate(tables)])
        recent = slice(-count - max(lengths), None)
        prefixes = prefix_hashes(tokens[:, recent])
        heads = (marks[:, recent].long() >> 1) + _HEAD
        for length in lengths:
            runs = run_hashes(prefixes, length)[:, 1:]
            runs[:, length:].add_(heads[:, :-length], alpha=weight(length))
            found = (runs[:, -count:] & (1 << _KEY_BITS) - 1) + (which << _KEY_BITS)
            nearest = torch.searchsorted(keys, found).clamp_(max=len(keys) - 1)
            ends |= keys[nearest] == found
    return breaks, ends
