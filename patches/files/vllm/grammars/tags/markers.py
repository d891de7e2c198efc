# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Finds a model's own tokens in a tag's fixed text."""

import re
from collections.abc import Mapping

from .envelope import Node, Text, Token, row

_LOOKS_LIKE_MARKUP = re.compile(r"(?=.*[^\w\s])(?=.*\w).{3,}", re.DOTALL)


class Markers:
    """`named_ids` has the added and the control tokens that an output may hold.

    Those that are only words or whitespace are no markers.
    """

    def __init__(self, named_ids: Mapping[str, int]) -> None:
        names = list(filter(_LOOKS_LIKE_MARKUP.fullmatch, named_ids))
        self._ids = {name: named_ids[name] for name in names}
        self._names = {token_id: name for name, token_id in self._ids.items()}
        longest_first = map(re.escape, sorted(names, key=len, reverse=True))
        self._pattern = re.compile(f"({'|'.join(longest_first) or '(?!)'})")

    def fixed(self, text: str) -> Node:
        """The node for just this text."""
        parts = enumerate(self._pattern.split(text))
        return row(
            *(self.token(t) if i % 2 else Text(t.encode()) for i, t in parts if t)
        )

    def token(self, name_or_id: object) -> Node:
        """The node for just this marker. Raises `ValueError` if it is none."""
        name = self.name(name_or_id)
        return Token(self._ids[name])

    def name(self, name_or_id: object) -> str:
        """The marker's text. Raises `ValueError` if it is no marker."""
        name = self._names.get(name_or_id) if type(name_or_id) is int else name_or_id
        if not isinstance(name, str) or name not in self._ids:
            raise ValueError(f"{name_or_id!r:.100} is no marker of this model")
        return name

    def size_of_common_start(self, texts: list[str]) -> int:
        """How many characters all the texts begin with, short of cutting a marker."""
        first, last = min(texts), max(texts)
        pairs = enumerate(zip(first, last, strict=False))
        size = next((at for at, (a, b) in pairs if a != b), len(first))
        for text in texts:
            for found in self._pattern.finditer(text):
                if found.start() < size < found.end():
                    size = found.start()
        return size

    def find(self, text: str) -> list[str]:
        """The markers that the text spells."""
        return self._pattern.findall(text)
