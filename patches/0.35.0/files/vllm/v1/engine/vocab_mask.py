# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The engines' methods to read the vocabulary mask, and to update it."""

import asyncio
import copy
import os
from functools import cached_property
from typing import TYPE_CHECKING, Any

from vllm.config.vocab_limit import masked_except
from vllm.logger import init_logger
from vllm.lora.request import LoRARequest
from vllm.tokenizers import TokenizerLike
from vllm.tokenizers.saved import SavedTokenizers
from vllm.v1.worker.vocab_mask import as_data, from_data
from vllm.vocab.token_ids import TokenIds

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.v1.engine.core_client import EngineCoreClient
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.engine.output_processor import OutputProcessor

logger = init_logger(__name__)

TokenizerOrFolder = TokenizerLike | str | os.PathLike[str]

MASK_UPDATES = ("reload_weights", "update_vocab_mask")
"""The workers' methods that can change the mask."""


class _FrontEndMask:
    """The workers hold the mask. The front end's copy serves admission and decoding."""

    model_config: "ModelConfig"
    engine_core: "EngineCoreClient"
    input_processor: "InputProcessor"
    output_processor: "OutputProcessor"

    _followed: dict[str, Any] | None = None
    _given_tokenizer: tuple[TokenIds, TokenizerLike] | None = None

    @cached_property
    def _saved_tokenizers(self) -> SavedTokenizers:
        return SavedTokenizers(
            self.model_config,
            trust_remote_code=self.model_config.trust_remote_code,
            worth_keeping=lambda _: True,
        )

    def _for_workers(self, tokenizer: TokenizerOrFolder) -> str | dict[str, Any]:
        """The argument for the workers' `update_vocab_mask`."""
        if isinstance(tokenizer, str | os.PathLike):
            return os.path.abspath(tokenizer)
        if not hasattr(tokenizer, "convert_ids_to_tokens"):
            raise TypeError(
                "update_vocab_mask takes a transformers tokenizer or its folder, got "
                f"{type(tokenizer).__name__}."
            )
        own = copy.deepcopy(tokenizer)  # The trainer may go on changing its own.
        ids = TokenIds.of(own, self.model_config.get_vocab_size())
        self._given_tokenizer = ids, own
        return as_data(ids)

    def _follow(self, states: list[dict[str, Any] | None]) -> None:
        """Take over what the workers' `get_vocab_mask_state` gave."""
        state = states[0]
        if state is None or state["tokens"] is None or state == self._followed:
            return
        self._followed = state
        config, adapters = self.model_config, self.input_processor.adapter_tokens
        config.masked_token_ids = state["masked_token_ids"] or None
        config.vocab_limit_ids = set(state["vocab_limit_ids"])
        adapters.forget_unread()
        decoder = self.input_processor.tokenizer
        if adapters.adds_tokens(ids := from_data(state["tokens"])):
            decoder = self._find_decoder(ids, state["folder"]) or decoder
        self.output_processor.tokenizer = decoder

    def _find_decoder(self, ids: TokenIds, folder: str | None) -> TokenizerLike | None:
        """The tokenizer that the workers follow, if this process can get at it."""
        if folder is None:
            given = self._given_tokenizer
            return given[1] if given and given[0] == ids else None
        try:
            saved = self._saved_tokenizers.read(folder)
        except Exception as e:
            logger.warning("Cannot read the tokenizer in %s: %r", folder, e)
            return None
        return saved.tokenizer if saved else None

    def _masked_for(self, adapter: LoRARequest | None) -> list[int]:
        own = self.input_processor.adapter_tokens.own_ids(adapter) if adapter else ()
        return sorted(masked_except(self.model_config, own))


class VocabMaskMixin(_FrontEndMask):
    """For `LLMEngine`. `LLM` documents these methods."""

    def get_masked_token_ids(
        self, lora_request: LoRARequest | None = None
    ) -> list[int]:
        self.follow_vocab_mask()
        return self._masked_for(lora_request)

    def update_vocab_mask(self, tokenizer: TokenizerOrFolder) -> None:
        argument = self._for_workers(tokenizer)
        self.engine_core.collective_rpc("update_vocab_mask", args=(argument,))
        self.follow_vocab_mask()

    def follow_vocab_mask(self) -> None:
        self._follow(self.engine_core.collective_rpc("get_vocab_mask_state"))


class AsyncVocabMaskMixin(_FrontEndMask):
    """For `AsyncLLM`. `LLM` documents these methods."""

    async def get_masked_token_ids(
        self, lora_request: LoRARequest | None = None
    ) -> list[int]:
        await self.follow_vocab_mask()
        return await asyncio.to_thread(self._masked_for, lora_request)

    async def update_vocab_mask(self, tokenizer: TokenizerOrFolder) -> None:
        args = (await asyncio.to_thread(self._for_workers, tokenizer),)
        await self.engine_core.collective_rpc_async("update_vocab_mask", args=args)
        await self.follow_vocab_mask()

    async def follow_vocab_mask(self) -> None:
        call = self.engine_core.collective_rpc_async
        await asyncio.to_thread(self._follow, await call("get_vocab_mask_state"))
