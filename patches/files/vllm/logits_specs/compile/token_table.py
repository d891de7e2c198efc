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
    """By id. Empty for control tokens and for ids without a token."""
    eos_ids: list[int]
    named_ids: dict[str, int]
    """The added tokens and the control tokens, which a grammar may name."""

    @classmethod
    def read(
        cls, tokenizer: "Tokenizer", size: int, eos_ids: list[int]
    ) -> "TokenTable":
        """The table of the ids below `size`. Raises `ValueError` for an unknown kind.

        A control token is one that the tokenizer calls special. Other added tokens,
        such as `<think>`, are text. The tokenizer is not changed.
        """
        added = getattr(tokenizer, "added_tokens_decoder", {})
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            texts = _from_json(backend.to_str(), size, eos_ids[0])
            # llguidance takes every added token of the form <...> for a special one.
            for i in added.keys() - texts.keys():
                texts[i] = backend.decode([i]).encode()
        elif getattr(tokenizer, "is_tekken", False):
            texts = _from_tekken(tokenizer)
        else:
            texts = _from_pieces(tokenizer)
        control_ids = {i for i, token in added.items() if token.special}
        control_ids.update(tokenizer.all_special_ids, eos_ids)
        for i in control_ids:
            texts.pop(i, None)
        ids = [i for i in sorted(control_ids | added.keys()) if i < size]
        names = tokenizer.convert_ids_to_tokens(ids)
        named_ids = {name: i for name, i in zip(names, ids, strict=True) if name}
        return cls([texts.get(i, b"") for i in range(size)], eos_ids, named_ids)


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
