# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The bytes of each token, whatever kind of tokenizer spells it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.vocab.token_ids import Tokenizer

_BYTE_PIECE = re.compile("<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [byte for byte in range(0x21, 0x100) if not 0x7F <= byte <= 0xA0]
_PRINTABLE.remove(0xAD)
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte
    for place, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}


@dataclass(frozen=True)
class TokenTable:
    texts: list[bytes]
    """Each id's bytes. Empty for control tokens and for ids without a token."""
    eos_ids: list[int]
    named_ids: dict[str, int]
    """The ids of the added and the control tokens, by the name a grammar may use."""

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
            texts = _from_decoder(backend)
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

    @cached_property
    def has_only_trailing_spaces(self) -> bool:
        """Whether tokens end with a space and none begins with one, as with `</w>`."""
        if any(text.startswith(b" ") for text in self.texts):
            return False
        return any(text.endswith(b" ") for text in self.texts)


def _from_decoder(backend: Any) -> dict[int, bytes]:
    """Each id's bytes, for a fast tokenizer.

    Each piece is decoded between two others, since decoders treat the ends of a text
    differently.
    """
    decode: Callable[[list[str]], str] = " ".join
    if backend.decoder is not None:
        decode = backend.decoder.decode
    head = len(decode(["a"]))
    tail = len(decode(["a", "a"])) - head
    if not tail:
        raise ValueError("its decoder drops repeated tokens, as one for speech does")

    def text(piece: str) -> bytes:
        decoded = decode(["a", piece, "a"])[head:-tail]
        if "\ufffd" not in decoded or "\ufffd" in piece:
            return decoded.encode()
        if byte := _BYTE_PIECE.fullmatch(piece):
            # WordPiece puts a space before a run of bytes, which no table can show.
            return bytes.fromhex(byte[1]) if decoded == "\ufffd" else b""
        return (
            bytes(map(_BYTE_OF.__getitem__, piece))
            if _BYTE_OF.keys() >= set(piece)
            else b""
        )

    return {i: text(piece) for piece, i in backend.get_vocab().items()}


def _from_tekken(mistral: Any) -> dict[int, bytes]:
    """Each ordinary id's bytes, for a `MistralTokenizer`."""
    tekken = mistral.tokenizer
    ordinary = range(tekken.num_special_tokens, mistral.vocab_size)
    return {i: tekken.id_to_byte_piece(i) for i in ordinary}


def _from_pieces(tokenizer: "Tokenizer") -> dict[int, bytes]:
    """Each id's bytes, for a Python tokenizer: SentencePiece, byte BPE, tiktoken."""
    byte_of = getattr(tokenizer, "byte_decoder", None)

    def text(piece: str | bytes) -> bytes:
        if isinstance(piece, bytes):
            return piece
        if byte_of and all(char in byte_of for char in piece):
            return bytes(byte_of[char] for char in piece)
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    return {i: text(piece) for piece, i in tokenizer.get_vocab().items()}
