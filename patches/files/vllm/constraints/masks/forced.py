# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The tokens that a sequence's constraints and its layout leave no choice about."""

import copy
from bisect import bisect_right
from collections.abc import Collection
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np
import numpy.typing as npt

from ..vocabulary import Vocabulary
from .layout import AFTER_GAPS, Layout
from .matcher import Follower, Matcher

_OPEN_TOKENS = 4
"""How many of a text's last tokens may change when more text follows."""
_MOST_BYTES_THROUGH_GAPS = 1024
"""A longer text is not extended, as that takes a call for each byte."""


class ForcedTokens:
    """Finds the tokens that constraints force, for one engine and one thread.

    Raises `LogitsSpecError` if the engine has no tokenizer.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._texts = vocabulary.table.texts
        names = {i: name.encode() for name, i in vocabulary.table.named_ids.items()}
        self._spellings = [t or names.get(i, b"") for i, t in enumerate(self._texts)]
        """With the names of control tokens, which a tag's text may have."""
        self._named_ids = names.keys()
        # The copy, as a fast tokenizer fails when two threads use it at once.
        self._tokenizer = vocabulary.tokenizer
        self._ids = {text: i for i, text in enumerate(self._texts) if text}
        self._sorted_texts = sorted(self._ids)
        self._merging_ids = lru_cache(4096)(self._find_merging_ids)
        self._byte_ids = [self._ids.get(bytes([byte]), -1) for byte in range(256)]
        self._layouts = WeakKeyDictionary[Matcher, tuple[int, Layout]]()
        """Each matcher's layout after that many of its tokens."""

    def find(
        self,
        matchers: Collection[Follower],
        last_id: int,
        eos_id: int | None,
        room: int,
    ) -> list[int]:
        """Up to `room` ids, as the tokenizer spells the forced text after `last_id`.

        They stop short of a token that could merge with what comes after the text.
        They end with `eos_id` if nothing else can follow. The matchers do not move.
        """
        text = max((each.text_ahead(self._text_ahead) for each in matchers), key=len)
        ids = self._tokenize(text, last_id) if text else []
        if not ids and (text or not any(each.has_ended() for each in matchers)):
            return []
        del ids[room + _OPEN_TOKENS :]
        allowed = -1
        for matcher in matchers:
            allowed &= _allowed_after(matcher, ids)
        if eos_id is not None and allowed == 1 << eos_id:
            ids.append(eos_id)
        elif allowed:
            del ids[self._count_settled(ids, allowed) :]
        else:
            return []  # The constraints disagree, which the next step will report.
        return ids[:room]

    def _text_ahead(self, matcher: Matcher) -> bytes:
        """The forced text, and on through each gap that the layout so far settles."""
        text = piece = matcher.forced_bytes()
        if not matcher.has_any_layout:
            return text
        layout, start = self._layout_of(matcher), len(matcher.accepted)
        try:
            while len(text) <= _MOST_BYTES_THROUGH_GAPS:
                layout.read(piece)
                if layout.is_in_string or not self._accepts(matcher, piece):
                    break
                next_bytes = self._next_bytes(matcher)
                gap = layout.rest_of_gap(next_bytes)
                if gap is None or not self._accepts(matcher, gap):
                    break
                text += gap
                if len(next_bytes) != 1 or not self._accepts(matcher, next_bytes):
                    break
                layout.read(gap + next_bytes)
                piece = matcher.forced_bytes()
                text += next_bytes + piece
        finally:
            matcher.rollback(len(matcher.accepted) - start)
        return text

    def _layout_of(self, matcher: Matcher) -> Layout:
        """A copy of the matcher's layout. Only the tokens that are new are read."""
        count, layout = self._layouts.get(matcher, (0, None))
        if layout is None or count > matcher.num_read:
            count, layout = 0, Layout()
        for token_id in matcher.accepted[count:]:
            layout.read(self._texts[token_id])
        matcher.num_read = len(matcher.accepted)
        self._layouts[matcher] = matcher.num_read, layout
        return copy.copy(layout)

    def _accepts(self, matcher: Matcher, text: bytes) -> bool:
        """Whether the matcher has moved past all of the text."""
        return all(matcher.try_accept(self._byte_ids[byte]) for byte in text)

    def _next_bytes(self, matcher: Matcher) -> bytes:
        """Those of `AFTER_GAPS` that may come next, or have no token to tell by."""
        bits = matcher.next_token_bitmask()
        ids = ((byte, self._byte_ids[byte]) for byte in AFTER_GAPS)
        return bytes(byte for byte, i in ids if i < 0 or bits[i >> 3] >> (i & 7) & 1)

    def _tokenize(self, text: bytes, last_id: int) -> list[int]:
        """Ids that spell the text's whole characters exactly; empty if none do.

        The text is encoded after the last token's text, as many tokenizers begin a text
        with a space; or after a NUL, if the last token would merge with it.
        """
        characters = text.decode(errors="ignore")
        if not text.startswith(whole := characters.encode()):
            return []
        for before in (self._spellings[last_id].decode(errors="ignore"), "\0"):
            ids = self._tokenizer.encode(before + characters, add_special_tokens=False)
            start, size = len(ids), 0
            while start and size < len(whole) and self._is_text(ids[start - 1]):
                start -= 1
                size += len(self._spellings[ids[start]])
            if b"".join(self._spellings[i] for i in ids[start:]) == whole:
                return list(ids[start:])
        return []

    def _is_text(self, token_id: int) -> bool:
        return token_id < len(self._texts) and bool(self._spellings[token_id])

    def _count_settled(self, ids: list[int], allowed: int) -> int:
        """How many of the ids are the same whichever of the `allowed` ones follows.

        After `"name": "`, a value such as `(none)` would be tokenized as ` "(`, so the
        model gets to choose from ` "` on.
        """
        size = len(self._texts) // 8 + 8  # With the padding of a bitmask.
        bits = np.frombuffer(allowed.to_bytes(size, "little"), np.uint8)
        for count in range(max(0, len(ids) - _OPEN_TOKENS), len(ids)):
            if not self._named_ids.isdisjoint(ids[count:]):
                continue  # Nothing merges with an added token, or across one.
            tail = b"".join(self._texts[i] for i in ids[count:])
            for start in range(len(self._texts[ids[count]])):
                merging = self._merging_ids(tail[start:])
                if len(merging) and (bits[merging >> 3] >> (merging & 7) & 1).any():
                    return count
        return len(ids)

    def _find_merging_ids(self, end: bytes) -> npt.NDArray[np.int64]:
        """The ids that would make a longer token with this end of a text.

        Where the rest of that token is no token, its first byte stands for it.
        """
        first = bisect_right(self._sorted_texts, end)
        last = bisect_right(self._sorted_texts, end + b"\xff")  # UTF-8 lacks that byte.
        found = set()
        for text in self._sorted_texts[first:last]:
            rest = text[len(end) :]
            found.add(self._ids.get(rest, self._ids.get(rest[:1])))
        return np.array([i for i in found if i is not None], np.int64)


def _allowed_after(matcher: Follower, ids: list[int]) -> int:
    """The ids allowed after `ids`, as an integer's bits; 0 if one of `ids` is not."""
    count = 0
    try:
        for token_id in ids:
            if not matcher.try_accept(token_id):
                return 0
            count += 1
        return int.from_bytes(matcher.next_token_bitmask(), "little")
    finally:
        matcher.rollback(count)
