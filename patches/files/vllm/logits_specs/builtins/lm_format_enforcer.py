# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The `lm_format_enforcer` processor."""

import codecs
import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from vllm.constraints.masks.bitmask import TokenMask, pack_bitmask
from vllm.constraints.vocabulary import Vocabulary

from ..constrained import ConstraintChecker
from ..regex_or_schema import RegexOrSchema
from . import Builtin

if TYPE_CHECKING:
    from lmformatenforcer import CharacterLevelParser, RegexParser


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


class LMFormatEnforcer(RegexOrSchema["RegexParser | dict[str, Any]"], TokenMask):
    """Uses the library's core, as its integrations need modules that are gone.

    The library knows characters, not bytes. One that the constraint names and that
    has no token of its own is spelled here from single-byte tokens.
    """

    library = "lm_format_enforcer"

    def start(self, compiled: "RegexParser | dict[str, Any]") -> None:
        from lmformatenforcer import (
            CharacterLevelParserConfig,
            JsonSchemaParser,
            TokenEnforcer,
        )

        if self.vocabulary not in _enforcer_tokens:
            _enforcer_tokens[self.vocabulary] = _EnforcerTokens(self.vocabulary)
        self._tokens = _enforcer_tokens[self.vocabulary]
        self._parser: CharacterLevelParser
        if isinstance(compiled, dict):
            config = CharacterLevelParserConfig(self._tokens.data.tokenizer_alphabet)
            self._parser = JsonSchemaParser(compiled, config)
        else:
            self._parser = copy.copy(compiled)
        self._enforcer = TokenEnforcer(self._tokens.data, self._parser)
        self._decoder = codecs.getincrementaldecoder("utf-8")()

    def accept_token(self, token_id: int) -> None:
        for char in self._decoder.decode(self.vocabulary.table.texts[token_id]):
            self._parser = self._parser.add_character(char)

    def next_token_bitmask(self, output_ids: Sequence[int]) -> bytes:
        self.accept_new_tokens(output_ids)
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
        return pack_bitmask(~banned)


BUILTINS = {
    "lm_format_enforcer": Builtin(
        LMFormatEnforcer,
        "constraint",
        ConstraintChecker,
        library=("lmformatenforcer", "lm-format-enforcer"),
    )
}
