# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Which ids a tokenizer has a token for. They are a set: there can be holes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

_LISTED = "_vllm_listed_ids"
_MOST_RANGES_SHOWN = 8

ConvertIds = Callable[[list[int]], Sequence[str | None]]
"""A tokenizer's `convert_ids_to_tokens`."""


class Tokenizer(Protocol):
    """What transformers' tokenizers and vLLM's own have in common."""

    @property
    def all_special_ids(self) -> list[int]: ...

    @property
    def eos_token_id(self) -> int | None: ...

    def __len__(self) -> int: ...

    def get_vocab(self) -> dict[str, int]: ...

    def encode(self, text: str, /, *, add_special_tokens: bool) -> list[int]: ...

    def convert_ids_to_tokens(self, ids: list[int], /) -> Sequence[str | None]: ...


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


def has_token(
    tokenizer: Tokenizer, token_id: int, convert: ConvertIds | None = None
) -> bool:
    """Whether the id stands for a token.

    A `convert_ids_to_tokens` that calls this passes the method beneath it as `convert`.
    """
    if token_id in _listed_ids(tokenizer):
        return True
    # `get_vocab()` omits ids for some tokenizers (Mistral, the first Qwen).
    try:
        (token,) = (convert or tokenizer.convert_ids_to_tokens)([token_id])
    except Exception:  # Each backend has its own way to refuse an id.
        return False
    stand_ins = (getattr(tokenizer, "unk_token", None), "<|unk|>")
    return token_id >= 0 and bool(token) and token not in stand_ins


def ids_without_token(tokenizer: Tokenizer, size: int) -> list[int]:
    """The ids below `size` that have no token, in order."""
    listed = _listed_ids(tokenizer)
    return [i for i in range(size) if i not in listed and not has_token(tokenizer, i)]


def end_of_tokens(tokenizer: Tokenizer) -> int:
    """One more than the highest id that has a token."""
    highest = max(_listed_ids(tokenizer))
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


def format_ids(ids: Iterable[int]) -> str:
    """The ids as text, such as `990-1009, 1020`, cut off after a few ranges."""
    runs: list[list[int]] = []
    for i in sorted(ids):
        if runs and runs[-1][1] == i - 1:
            runs[-1][1] = i
        else:
            runs.append([i, i])
    shown = [str(a) if a == b else f"{a}-{b}" for a, b in runs[:_MOST_RANGES_SHOWN]]
    if len(runs) > _MOST_RANGES_SHOWN:
        shown.append("...")
    return ", ".join(shown)


def _listed_ids(tokenizer: Tokenizer) -> frozenset[int]:
    """The ids in `get_vocab()`. That is slow, so they are kept on the tokenizer."""
    if (ids := getattr(tokenizer, _LISTED, None)) is None:
        try:
            vocab = tokenizer.get_vocab()
            ids = frozenset(vocab.values())
            # ChatGLM spells every unknown id as "", so that entry follows a gap.
            # Whisper's "" is a token like any other.
            if (empty := vocab.get("")) and empty - 1 not in ids:
                ids -= {empty}
            ids |= {*getattr(tokenizer, "all_special_ids", ())} - {None}
        except (AttributeError, NotImplementedError):  # A minimal custom tokenizer.
            ids = frozenset(range(len(tokenizer)))
        setattr(tokenizer, _LISTED, ids)
    return ids
