# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The bytes of each token, which is all that a constraint needs of a tokenizer."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.vocab.token_ids import Tokenizer


@dataclass(frozen=True)
class TokenTable:
    texts: list[bytes]
    """By id. Empty for special tokens and for ids without a token."""
    eos_ids: list[int]

    @classmethod
    def read(
        cls, tokenizer: "Tokenizer", size: int, eos_ids: list[int]
    ) -> "TokenTable":
        """The table of the ids below `size`. Raises `ValueError` for an unknown kind.

        The tokenizer is not changed.
        """
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            texts = _from_json(backend.to_str(), size, eos_ids[0])
        elif getattr(tokenizer, "is_tekken", False):
            texts = _from_tekken(tokenizer)
        else:
            texts = _from_pieces(tokenizer)
        for i in (*tokenizer.all_special_ids, *eos_ids):
            texts.pop(i, None)
        return cls([texts.get(i, b"") for i in range(size)], eos_ids)


def _from_json(tokenizer_json: str, size: int, eos_id: int) -> dict[int, bytes]:
    """For fast tokenizers, whose JSON form llguidance reads."""
    from llguidance import LLTokenizer

    parsed = LLTokenizer(tokenizer_json, eos_token=eos_id, slices=[])
    ids = range(min(size, parsed.vocab_size))
    return {i: parsed.decode_bytes([i]) for i in ids if not parsed.is_special_token(i)}


def _from_tekken(mistral: Any) -> dict[int, bytes]:
    """For vLLM's `MistralTokenizer`, which only some releases have."""
    tekken = mistral.tokenizer
    ordinary = range(tekken.num_special_tokens, mistral.vocab_size)
    return {i: tekken.id_to_byte_piece(i) for i in ordinary}


def _from_pieces(tokenizer: "Tokenizer") -> dict[int, bytes]:
    """For tokenizers written in Python: SentencePiece, byte-level BPE, tiktoken."""
    byte_of = getattr(tokenizer, "byte_decoder", None)

    def text(piece: str | bytes) -> bytes:
        if isinstance(piece, bytes):
            return piece
        if byte_of and all(char in byte_of for char in piece):
            return bytes(byte_of[char] for char in piece)
        if fallback := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(fallback[1])
        return piece.replace("▁", " ").encode()

    return {i: text(piece) for piece, i in tokenizer.get_vocab().items()}
