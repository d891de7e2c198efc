# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The built-in processors on lm-format-enforcer and outlines."""

import codecs
import copy
import functools
import importlib.metadata
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from .bitmask import TokenMask, keep_bits, pack
from .constrained import Constrained
from .spec import LogitsSpecError
from .vocabulary import Vocabulary


class _OnLibrary(Constrained):
    library: str

    def __init__(
        self,
        vocabulary: Vocabulary,
        /,
        regex: str | None = None,
        json_schema: dict[str, Any] | str | None = None,
    ) -> None:
        if (regex is None) == (json_schema is None):
            raise LogitsSpecError("give exactly one of regex and json_schema")
        if regex is None:
            super().__init__(vocabulary, self.library, "json_schema", json_schema)
        else:
            super().__init__(vocabulary, self.library, "regex", regex)


class Outlines(_OnLibrary):
    """outlines' own processor where 1.0 or newer is installed, else its engine."""

    library = "outlines"

    def start(self, compiled: Any) -> None:
        from outlines_core import Guide

        self._guide = self._processor = None
        self._last_id = self.vocabulary.table.eos_ids[0]
        if _has_outlines_1():
            from outlines.backends.outlines_core import OutlinesCoreLogitsProcessor

            self._processor = OutlinesCoreLogitsProcessor(compiled, "torch")
        else:
            self._guide = Guide(compiled)

    def advance(self, token_id: int) -> None:
        self._last_id = token_id
        if self._guide is not None:
            self._guide.advance(token_id, return_tokens=False)

    def __call__(self, output_ids: Sequence[int], logits: torch.Tensor) -> torch.Tensor:
        self.follow(output_ids)
        if self._guide is not None:
            words = np.zeros(-(-self.vocabulary.size // 32), np.uint32)
            self._guide.write_mask_into(words.ctypes.data, len(words), words.itemsize)
            return keep_bits(logits, words.tobytes())
        assert self._processor is not None
        # It reads only the last id. Compiling its kernel would stall the batch.
        with torch.compiler.set_stance("force_eager"):
            logits = self._processor(torch.tensor([self._last_id]), logits)
        self._last_id = self.vocabulary.table.eos_ids[0]
        return logits


@functools.cache
def _has_outlines_1() -> bool:
    found = importlib.metadata.distributions(name="outlines")
    return any(not outlines.version.startswith("0.") for outlines in found)


class _EnforcerTokens:
    """lm-format-enforcer's view of a tokenizer: the tokens that are whole text."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        from lmformatenforcer import TokenEnforcerTokenizerData

        table = vocabulary.table
        whole = []
        self.id_of_byte: dict[int, int] = {}
        for i, text in enumerate(table.texts):
            if len(text) == 1:
                self.id_of_byte[text[0]] = i
            if text and "\ufffd" not in (string := text.decode(errors="replace")):
                whole.append((i, string, True))
        self.data = TokenEnforcerTokenizerData(
            whole,
            lambda ids: b"".join(table.texts[i] for i in ids).decode(errors="replace"),
            table.eos_ids,
            use_bitmask=False,
            vocab_size=vocabulary.size,
        )
        self.alphabet = frozenset(self.data.tokenizer_alphabet)
        self.control_ids = [i for i, text, _ in whole if min(text) < " "]


_enforcer_tokens: WeakKeyDictionary[Vocabulary, _EnforcerTokens] = WeakKeyDictionary()


class LMFormatEnforcer(_OnLibrary, TokenMask):
    """Uses the library's core, as its integrations need modules that are gone.

    The library knows characters, not bytes. One that the constraint names and that
    has no token of its own is spelled here from single-byte tokens.
    """

    library = "lm_format_enforcer"

    def start(self, compiled: Any) -> None:
        from lmformatenforcer import (
            CharacterLevelParserConfig,
            JsonSchemaParser,
            TokenEnforcer,
        )

        if self.vocabulary not in _enforcer_tokens:
            _enforcer_tokens[self.vocabulary] = _EnforcerTokens(self.vocabulary)
        self._tokens = _enforcer_tokens[self.vocabulary]
        if self.constraint.kind == "regex":
            self._parser = copy.copy(compiled)
        else:
            config = CharacterLevelParserConfig(self._tokens.data.tokenizer_alphabet)
            self._parser = JsonSchemaParser(compiled, config)
        self._enforcer = TokenEnforcer(self._tokens.data, self._parser)
        self._decoder = codecs.getincrementaldecoder("utf-8")()

    def advance(self, token_id: int) -> None:
        for char in self._decoder.decode(self.vocabulary.table.texts[token_id]):
            self._parser = self._parser.add_character(char)

    def allowed(self, output_ids: Sequence[int]) -> bytes:
        self.follow(output_ids)
        banned = np.ones(self.vocabulary.size, dtype=bool)
        begun = self._decoder.getstate()[0]
        if not begun:
            # Asked afresh at each state, it keeps no copy of every prefix.
            self._enforcer.root_parser = self._parser
            self._enforcer.prefix_states.clear()
            banned[self._enforcer.get_allowed_tokens([]).allowed_tokens] = False
        for char in set(self._parser.get_allowed_characters()) - self._tokens.alphabet:
            spelled = char.encode(errors="ignore")
            known = all(byte in self._tokens.id_of_byte for byte in spelled)
            if spelled and known and spelled.startswith(begun):
                banned[self._tokens.id_of_byte[spelled[len(begun)]]] = False
        if self.constraint.kind == "json_schema":
            banned[self._tokens.control_ids] = True  # It would allow them in strings.
        return pack(~banned)
