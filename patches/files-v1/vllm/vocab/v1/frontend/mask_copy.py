# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The engines' methods to read the vocabulary mask, and to update it."""

import asyncio
import copy
import os
from collections.abc import AsyncIterator, Iterator, MutableSequence
from contextlib import asynccontextmanager, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from vllm.logger import init_logger
from vllm.lora.request import LoRARequest
from vllm.tokenizers import TokenizerLike
from vllm.v1.engine.core_client import EngineCoreClient, InprocClient
from vllm.vocab.padding_watch import REQUESTS_BETWEEN_LOOKS
from vllm.vocab.token_sets import TokenIds
from vllm.vocab.v1.config.apply_limit import masked_except
from vllm.vocab.v1.saved_tokenizers import SavedTokenizer, SavedTokenizers, pack

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.engine.output_processor import OutputProcessor

logger = init_logger(__name__)

TokenizerOrFolder = TokenizerLike | str | os.PathLike[str]


class _FrontEndMask:
    """The front end's copy of the workers' mask, for admission and decoding.

    Any call to the workers may change the weights or the mask, as through a worker
    extension. Trainers make many in a row, so the copy is fetched only when a request
    needs it. The workers then also look which masked rows have changed.
    """

    vllm_config: "VllmConfig"
    model_config: "ModelConfig"
    engine_core: EngineCoreClient
    input_processor: "InputProcessor"
    output_processor: "OutputProcessor"

    _latest: SavedTokenizer | None = None
    _digest: str | None = None
    """The digest of the last tokenizer files that the workers sent."""

    @cached_property
    def _saved(self) -> SavedTokenizers:
        trust = self.model_config.trust_remote_code
        return SavedTokenizers(self.model_config, trust_remote_code=trust, decodes=True)

    def _for_workers(
        self, tokenizer: TokenizerOrFolder, with_files: bool = False
    ) -> str | dict[str, Any]:
        """The argument for the workers' `update_vocab_mask`."""
        if isinstance(tokenizer, str | os.PathLike):
            return os.path.abspath(tokenizer)
        if not hasattr(tokenizer, "convert_ids_to_tokens"):
            raise TypeError(
                "update_vocab_mask takes a transformers tokenizer or its folder, got "
                f"{type(tokenizer).__name__}."
            )
        # The trainer may go on changing its own.
        self._latest = latest = self._saved.describe(copy.deepcopy(tokenizer))
        self._digest = None
        if with_files and latest.decoder is not None:
            return latest.ids.to_data() | {"files": pack(latest.decoder)}
        return latest.ids.to_data()

    def _take_over(self, states: list[dict[str, Any] | None]) -> bool:
        """Adopt the result of `get_vocab_mask_state`. False if it may still change."""
        if (state := states[0]) is None:
            return True
        self.model_config.masked_token_ids = state["masked_token_ids"] or None
        self.model_config.vocab_limit_ids = set(state["vocab_limit_ids"])
        tokens = self.input_processor.adapter_tokens
        tokens.mask_is_stated = state["is_stated"]
        tokens.base_decoder = self._find_decoder(state)
        return bool(state["is_settled"])

    def _find_decoder(self, state: dict[str, Any]) -> TokenizerLike | None:
        """The tokenizer that the workers follow, if it is needed and can be had."""
        if state["files"]:
            try:
                self._latest = self._saved.unpack(state["files"])
            except Exception as e:
                logger.warning("Cannot read the new weights' tokenizer: %r", e)
            self._digest = state["digest"]
        ids = state["tokens"] and TokenIds.from_data(state["tokens"])
        return (
            self._latest.decoder if self._latest and self._latest.ids == ids else None
        )

    def _masked_for(self, adapter: LoRARequest | None) -> list[int]:
        own = self.input_processor.adapter_tokens.own_ids(adapter) if adapter else ()
        return sorted(masked_except(self.model_config, own))


class VocabMaskMixin(_FrontEndMask):
    """`LLMEngine`'s methods for the mask. `LLM` documents the first two."""

    _is_stale = False
    _requests_since_look = 0

    def get_masked_token_ids(
        self, lora_request: LoRARequest | None = None
    ) -> list[int]:
        self._fetch_mask()
        return self._masked_for(lora_request)

    def update_vocab_mask(self, tokenizer: TokenizerOrFolder) -> None:
        args = (self._for_workers(tokenizer),)
        with self.calling_workers("update_vocab_mask"):
            self.engine_core.collective_rpc("update_vocab_mask", args=args)

    @contextmanager
    def calling_workers(self, method: object) -> Iterator[None]:
        """Wrap each `collective_rpc` in this, to mark the mask's copy as stale."""
        if method == "get_masked_token_ids":
            self._fetch_mask()
        self._is_stale = self.model_config.runner_type == "generate"
        yield
        # A core in another process sees to the running requests by itself.
        is_running = self.output_processor.has_unfinished_requests()
        if self._is_stale and is_running and self._is_in_process:
            self._fetch_mask()

    def refresh_vocab_mask(self) -> None:
        """Fetch the mask if it may have changed. Call it before each request."""
        self._requests_since_look += 1
        # In its own process, a trainer can write to the model without any call.
        is_due = (
            self._requests_since_look >= REQUESTS_BETWEEN_LOOKS
            or not self.output_processor.has_unfinished_requests()
        )
        if self._is_in_process and is_due and self._is_watched:
            self._requests_since_look = 0
            self._fetch_mask(on_all_ranks=True)
        elif self._is_stale:
            self._fetch_mask()

    @property
    def _is_in_process(self) -> bool:
        return isinstance(self.engine_core, InprocClient)

    @cached_property
    def _is_watched(self) -> bool:
        """Whether other weights could change the mask. Each fetch updates this."""
        config = self.model_config
        return config.vocab_limit == "auto" and bool(config.vocab_limit_ids)

    def _fetch_mask(self, on_all_ranks: bool = False) -> None:
        # Under an external launcher, only requests are sure to come on every rank.
        parallel = self.vllm_config.parallel_config
        is_launched = parallel.distributed_executor_backend == "external_launcher"
        compare = on_all_ranks or not is_launched or parallel.world_size == 1
        states: list[dict[str, Any] | None] = self.engine_core.collective_rpc(
            "get_vocab_mask_state", args=(compare, self._digest)
        )
        self._is_watched = bool(states[0] and states[0]["is_watched"])
        self._is_stale = not self._take_over(states)


class AsyncVocabMaskMixin(_FrontEndMask):
    """`AsyncLLM`'s methods for the mask. Several of those may share the workers."""

    _own_index = 0
    _calls_at_fetch = 0

    def share_vocab_mask(self, addresses: dict[str, Any] | None, index: int) -> None:
        """Take from `addresses` the API servers' shared counts of worker calls."""
        if addresses and "worker_calls" in addresses:
            self._calls, self._own_index = addresses.pop("worker_calls"), index

    async def get_masked_token_ids(
        self, lora_request: LoRARequest | None = None
    ) -> list[int]:
        await self.refresh_vocab_mask()
        return await asyncio.to_thread(self._masked_for, lora_request)

    async def update_vocab_mask(self, tokenizer: TokenizerOrFolder) -> None:
        has_peers = len(self._calls) > 1
        args = (await asyncio.to_thread(self._for_workers, tokenizer, has_peers),)
        async with self.calling_workers("update_vocab_mask"):
            await self.engine_core.collective_rpc_async("update_vocab_mask", args=args)

    @asynccontextmanager
    async def calling_workers(self, method: object) -> AsyncIterator[None]:
        """Wrap each `collective_rpc` in this, to mark every mask copy as stale."""
        if method == "get_masked_token_ids":
            await self.refresh_vocab_mask()
        try:
            yield
        finally:
            if self.model_config.runner_type == "generate":
                self._calls[self._own_index] += 1

    async def refresh_vocab_mask(self) -> None:
        """Fetch the mask if the workers were called since the last fetch.

        Requests that arrive together wait for one fetch.
        """
        if sum(self._calls) == self._calls_at_fetch:
            return
        async with self._fetching:
            if (calls := sum(self._calls)) != self._calls_at_fetch:
                states: list[dict[str, Any] | None]
                states = await self.engine_core.collective_rpc_async(
                    "get_vocab_mask_state", args=(True, self._digest)
                )
                if await asyncio.to_thread(self._take_over, states):
                    self._calls_at_fetch = calls

    @cached_property
    def _calls(self) -> MutableSequence[int]:
        """How many calls to the workers each API server process has finished."""
        return [0]

    @cached_property
    def _fetching(self) -> asyncio.Lock:
        return asyncio.Lock()
