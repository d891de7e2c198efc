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
from vllm.tokenizers.saved import SavedTokenizer, SavedTokenizers
from vllm.vocab.token_ids import TokenIds

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.v1.engine.core_client import EngineCoreClient
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.engine.output_processor import OutputProcessor

logger = init_logger(__name__)

TokenizerOrFolder = TokenizerLike | str | os.PathLike[str]

_UPDATES = ("reload_weights", "update_vocab_mask")
"""After these the mask is fetched at once, while their folder still exists."""


class _FrontEndMask:
    """The workers hold the mask. The front end's copy serves admission and decoding."""

    model_config: "ModelConfig"
    engine_core: "EngineCoreClient"
    input_processor: "InputProcessor"
    output_processor: "OutputProcessor"

    _is_stale = False
    """Any call to the workers may change the mask, as through a worker extension.
    Trainers make many in a row, so the mask is fetched only for the next request."""
    _latest: SavedTokenizer | None = None

    @cached_property
    def _saved(self) -> SavedTokenizers:
        trust = self.model_config.trust_remote_code
        return SavedTokenizers(self.model_config, trust_remote_code=trust, decodes=True)

    def _for_workers(self, tokenizer: TokenizerOrFolder) -> str | dict[str, Any]:
        """The argument for the workers' `update_vocab_mask`."""
        if isinstance(tokenizer, str | os.PathLike):
            return os.path.abspath(tokenizer)
        if not hasattr(tokenizer, "convert_ids_to_tokens"):
            raise TypeError(
                "update_vocab_mask takes a transformers tokenizer or its folder, got "
                f"{type(tokenizer).__name__}."
            )
        # The trainer may go on changing its own.
        self._latest = self._saved.describe(copy.deepcopy(tokenizer))
        return self._latest.ids.to_data()

    def _take_over(self, states: list[dict[str, Any] | None]) -> None:
        """Take over what the workers' `get_vocab_mask_state` gave."""
        if (state := states[0]) is None or state["tokens"] is None:
            return
        self.model_config.masked_token_ids = state["masked_token_ids"] or None
        self.model_config.vocab_limit_ids = set(state["vocab_limit_ids"])
        decoder = self._find_decoder(
            TokenIds.from_data(state["tokens"]), state["folder"]
        )
        if decoder is None:
            decoder = self.input_processor.tokenizer
        self.output_processor.tokenizer = decoder

    def _find_decoder(self, ids: TokenIds, folder: str | None) -> TokenizerLike | None:
        """The tokenizer that the workers follow, if it is needed and can be had."""
        if folder is not None and self._saved.needs_decoder(ids):
            try:
                # The folder may be gone, or hold a later tokenizer, by now.
                if (saved := self._saved.read(folder)) and saved.ids == ids:
                    self._latest = saved
            except Exception as e:
                logger.warning("Cannot read the tokenizer in %s: %r", folder, e)
        return (
            self._latest.decoder if self._latest and self._latest.ids == ids else None
        )

    def _masked_for(self, adapter: LoRARequest | None) -> list[int]:
        own = self.input_processor.adapter_tokens.own_ids(adapter) if adapter else ()
        return sorted(masked_except(self.model_config, own))


class VocabMaskMixin(_FrontEndMask):
    """For `LLMEngine`. `LLM` documents the first two methods."""

    def get_masked_token_ids(
        self, lora_request: LoRARequest | None = None
    ) -> list[int]:
        self._fetch_mask()
        return self._masked_for(lora_request)

    def update_vocab_mask(self, tokenizer: TokenizerOrFolder) -> None:
        args = (self._for_workers(tokenizer),)
        self.engine_core.collective_rpc("update_vocab_mask", args=args)
        self._fetch_mask()

    def after_worker_call(self, method: object) -> None:
        """Call it after each `collective_rpc`."""
        self._is_stale = self.model_config.runner_type == "generate"
        if method in _UPDATES:
            self.refresh_vocab_mask()

    def refresh_vocab_mask(self) -> None:
        """Call it before each request."""
        if self._is_stale:
            self._fetch_mask()

    def _fetch_mask(self) -> None:
        self._take_over(self.engine_core.collective_rpc("get_vocab_mask_state"))
        self._is_stale = False


class AsyncVocabMaskMixin(_FrontEndMask):
    """The same for `AsyncLLM`."""

    async def get_masked_token_ids(
        self, lora_request: LoRARequest | None = None
    ) -> list[int]:
        self._is_stale = True
        await self.refresh_vocab_mask()
        return await asyncio.to_thread(self._masked_for, lora_request)

    async def update_vocab_mask(self, tokenizer: TokenizerOrFolder) -> None:
        args = (await asyncio.to_thread(self._for_workers, tokenizer),)
        await self.engine_core.collective_rpc_async("update_vocab_mask", args=args)
        await self.after_worker_call("update_vocab_mask")

    async def after_worker_call(self, method: object) -> None:
        self._is_stale = self.model_config.runner_type == "generate"
        if method in _UPDATES:
            await self.refresh_vocab_mask()

    async def refresh_vocab_mask(self) -> None:
        """Requests that arrive together wait for one fetch."""
        async with self._fetching:
            if self._is_stale:
                call = self.engine_core.collective_rpc_async
                self._is_stale = False  # A call that ends meanwhile sets it again.
                try:
                    await asyncio.to_thread(
                        self._take_over, await call("get_vocab_mask_state")
                    )
                except asyncio.CancelledError:  # That request's client has left.
                    self._is_stale = True
                    raise

    @cached_property
    def _fetching(self) -> asyncio.Lock:
        return asyncio.Lock()
