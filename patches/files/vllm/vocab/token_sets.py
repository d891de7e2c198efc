# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""All the ids that a tokenizer has a token for. They are a set: there can be holes."""

from dataclasses import dataclass
from typing import Any

from .token_ids import Tokenizer, has_token, listed_ids


@dataclass(frozen=True)
class TokenIds:
    """What a mask needs to know of a tokenizer, for a model of a given size."""

    tokenless: frozenset[int]
    """The model's ids that have no token."""
    end: int
    """One more than the highest id with a token. It may exceed the model's size."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, size: int) -> "TokenIds":
        tokenless = frozenset(ids_without_token(tokenizer, size))
        # The tokenizer may have grown since its ids were first listed.
        highest = next((i for i in reversed(range(size)) if i not in tokenless), 0)
        return cls(tokenless, max(end_of_tokens(tokenizer), highest + 1))

    def to_data(self) -> dict[str, Any]:
        """A form that crosses processes without pickle."""
        return {"tokenless": list(self.tokenless), "end": self.end}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "TokenIds":
        return cls(frozenset(data["tokenless"]), data["end"])


def ids_without_token(tokenizer: Tokenizer, size: int) -> list[int]:
    """The ids below `size` that have no token, in order."""
    listed = listed_ids(tokenizer)
    return [i for i in range(size) if i not in listed and not has_token(tokenizer, i)]


def end_of_tokens(tokenizer: Tokenizer) -> int:
    """One more than the highest id that has a token."""
    highest = max(listed_ids(tokenizer))
    return max(highest, getattr(tokenizer, "max_token_id", highest)) + 1


def is_placeholder(tokenizer: Tokenizer) -> bool:
    """Whether the tokenizer has only special tokens.

    transformers makes such a one when it finds no tokenizer files.
    """
    return len(tokenizer.get_vocab()) <= len(tokenizer.all_special_ids)


def ordinary_tokens(tokenizer: Tokenizer) -> set[tuple[str, int]]:
    """Each token and its id, less the added ones, which fine-tunes often rename."""
    added = getattr(tokenizer, "added_tokens_decoder", {})
    return {(token, i) for token, i in tokenizer.get_vocab().items() if i not in added}
