# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What processors may know of the engine's vocabulary."""

import copy
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import Protocol

from vllm.vocab.token_ids import Tokenizer
from vllm.vocab.token_table import TokenTable

from .errors import LogitsSpecError


class TextTokenizer(Tokenizer, Protocol):
    """A tokenizer that is also asked to encode text, and what ends it."""

    @property
    def eos_token_id(self) -> int | None: ...

    def encode(self, text: str, /, *, add_special_tokens: bool) -> list[int]: ...


class Vocabulary:
    """An engine's vocabulary: its size, masked ids, tokenizer and token table.

    Everything costly is built at first use, and once per engine.
    """

    def __init__(
        self,
        size: int,
        load_tokenizer: Callable[[], TextTokenizer | None],
        load_eos_ids: Callable[[], Iterable[int]] = tuple,
        masked_ids: Collection[int] = (),
    ) -> None:
        self.size = size
        self.masked_ids = frozenset(masked_ids)
        self._load_tokenizer = load_tokenizer
        self._load_eos_ids = load_eos_ids

    @cached_property
    def engine_tokenizer(self) -> TextTokenizer:
        """The engine's tokenizer, to read only. Raises `LogitsSpecError` if none."""
        if (tokenizer := self._load_tokenizer()) is None:
            raise LogitsSpecError(
                "it needs a tokenizer, but skip_tokenizer_init is set"
            )
        return tokenizer

    @cached_property
    def tokenizer(self) -> TextTokenizer:
        """A copy of the tokenizer, which can encode while the engine's is in use."""
        return copy.deepcopy(self.engine_tokenizer)

    @cached_property
    def table(self) -> TokenTable:
        """Each token's bytes. Raises `LogitsSpecError` if they cannot be read."""
        tokenizer = self.engine_tokenizer
        configured = [tokenizer.eos_token_id, *sorted(self._load_eos_ids())]
        eos_ids = [i for i in configured if i is not None and 0 <= i < self.size]
        if not eos_ids:
            raise LogitsSpecError("it needs an EOS token, and the model has none")
        try:
            return TokenTable.read(tokenizer, self.size, list(dict.fromkeys(eos_ids)))
        except ValueError as e:
            raise LogitsSpecError(
                f"this model's tokenizer is not supported: {e}"
            ) from e
