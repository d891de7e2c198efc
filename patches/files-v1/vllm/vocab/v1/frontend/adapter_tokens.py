# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Gives an adapter's requests the tokens that the adapter's own tokenizer adds."""

import asyncio
import copy
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any, TypeVar

from cachetools import LRUCache

from vllm.compat import adapts_head_by_default
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.logger import init_logger
from vllm.lora.request import LoRARequest
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.tokenizers import TokenizerLike
from vllm.v1.engine import EngineCoreRequest
from vllm.vocab.adapter_shapes import (
    check_adapter_shapes,
    read_adapter_shapes,
    read_changed_ids,
)
from vllm.vocab.id_ranges import format_ids
from vllm.vocab.limit import log_unmasked
from vllm.vocab.rows import Padding
from vllm.vocab.tensors import Shapes, VocabRowsError
from vllm.vocab.token_sets import TokenIds
from vllm.vocab.v1.config.apply_limit import extra_ids
from vllm.vocab.v1.saved_tokenizers import SavedTokenizer, SavedTokenizers

logger = init_logger(__name__)

_Params = TypeVar("_Params", bound=SamplingParams | PoolingParams)
_Tokenizer = TypeVar("_Tokenizer", bound=TokenizerLike | None)
Fit = Callable[[VllmConfig, str, Shapes], set[int]]
"""Gives the ids that a folder's adapter has rows for, or raises `VocabRowsError`."""


@dataclass(frozen=True)
class _Adapter:
    folder: str | None = None
    """None if it was not found."""
    version: object = None
    """Changes when the folder must be read again."""
    saved: SavedTokenizer | None = None
    changed_ids: frozenset[int] = frozenset()
    """The ids without a token whose rows it changes, if it has no tokenizer."""


class AdapterTokens:
    """It follows each adapter's folder, since a worker may read that again at any time.

    The ids travel with each request, so that all ranks agree on them.
    """

    def __init__(
        self, vllm_config: VllmConfig, *, decodes: bool = True, fit: Fit | None = None
    ) -> None:
        """`fit` is for workers that can serve an adapter's own rows."""
        self._vllm_config = vllm_config
        self._fit = fit
        self._decodes = decodes
        self._lock = threading.Lock()
        self.base_decoder: TokenizerLike | None = None
        """The base model's tokenizer, if a weight update has added tokens to it."""
        self.mask_is_stated = False
        """Whether a trainer has said which ids are padding, whatever their weights."""

    def admit(self, params: _Params, adapter: LoRARequest) -> _Params:
        """`params`, or a shallow copy that names the adapter's own ids.

        Raises `VLLMValidationError` if the adapter does not fit the model's rows.
        """
        own_ids = self.own_ids(adapter)
        if not isinstance(params, SamplingParams):
            return params
        admitted = copy.copy(params)
        admitted._adapter_token_ids = own_ids
        return admitted

    async def admit_async(self, params: _Params, adapter: LoRARequest) -> _Params:
        """`admit` without blocking the event loop."""
        await self.load_async(adapter)
        return self.admit(params, adapter)

    def admit_in_core(self, request: EngineCoreRequest) -> None:
        """Stand in for a front end that knows nothing of this, such as the Rust one."""
        params, adapter = request.sampling_params, request.lora_request
        if params and adapter and params._adapter_token_ids is None:
            params._adapter_token_ids = self.own_ids(adapter)

    def own_ids(self, adapter: LoRARequest) -> tuple[int, ...]:
        """The ids that `vocab_limit` masks for others, and that the adapter uses."""
        saved = self.load(adapter)
        config = self._vllm_config.model_config
        masked = config.vocab_limit_ids or set()
        if isinstance(limit := config.vocab_limit, int):
            masked = {i for i in extra_ids(config) if i < limit}
        if saved:
            return tuple(masked - saved.ids.tokenless)
        if not self._follows_weights:
            return ()
        return tuple(masked & self._loaded(adapter).changed_ids)

    def tokenizer_for(
        self, adapter: LoRARequest | None, default: _Tokenizer
    ) -> _Tokenizer | TokenizerLike:
        """What decodes a request's output: `default`, unless tokens were added."""
        if default is None:
            return default
        saved = self._loaded(adapter).saved if adapter else None
        if saved and saved.decoder is not None:
            return saved.decoder
        return default if self.base_decoder is None else self.base_decoder

    def load(self, adapter: LoRARequest) -> SavedTokenizer | None:
        """The adapter's tokenizer, if it has one that matters. Raises like `admit`."""
        if self._vllm_config.lora_config is None:
            return None
        if known := self._up_to_date(adapter):
            return known.saved
        known = _Adapter()
        if folder := _find_folder(adapter.lora_path):
            version = self._version_of(folder)
            shapes = read_adapter_shapes(folder)
            brought = self._check_shapes(adapter, folder, shapes)
            saved = self._read_tokenizer(adapter, folder)
            changed = frozenset[int]()
            if not saved:
                changed = self._read_changed_ids(adapter, folder, brought)
            known = _Adapter(folder, version, saved, changed)
        with self._lock:
            self._known[_key(adapter)] = known
        return known.saved

    async def load_async(self, adapter: LoRARequest) -> None:
        """`load` without blocking the event loop."""
        if not self._up_to_date(adapter):
            loop = asyncio.get_running_loop()
            await loop.run_in_executor(self._thread, self.load, adapter)

    def _loaded(self, adapter: LoRARequest) -> _Adapter:
        """What `load` last found, without a look at the folder."""
        with self._lock:
            return self._known.get(_key(adapter), _Adapter())

    def _up_to_date(self, adapter: LoRARequest) -> _Adapter | None:
        """What is known of the adapter, unless its folder has changed.

        One that was deleted has not: the workers may still have the adapter.
        """
        with self._lock:
            known = self._known.get(_key(adapter))
        if known is None:
            return None
        version = self._version_of(known.folder or adapter.lora_path)
        return known if version in (None, known.version) else None

    def _version_of(self, folder: str) -> object:
        """None if the folder is missing or empty."""
        try:
            with os.scandir(folder) as entries:
                files = {(entry.name, entry.stat().st_ctime_ns) for entry in entries}
        except OSError:
            return None
        # An update may free rows, so that a tokenizer that was skipped matters.
        is_masked = bool(self._vllm_config.model_config.vocab_limit_ids)
        return (files, is_masked) if files else None

    @cached_property
    def _known(self) -> LRUCache[tuple[int, str], _Adapter]:
        """Outlasts the workers' own cache, as a loaded adapter's folder may be gone."""
        loaded = getattr(self._vllm_config.lora_config, "max_cpu_loras", None) or 0
        return LRUCache(2 * loaded + 32)

    @cached_property
    def _saved(self) -> SavedTokenizers:
        # Loading an adapter runs none of its code, whatever the model may do.
        config = self._vllm_config.model_config
        return SavedTokenizers(config, trust_remote_code=False, decodes=self._decodes)

    @cached_property
    def _thread(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, thread_name_prefix="adapter_tokens")

    @property
    def _follows_weights(self) -> bool:
        limit = self._vllm_config.model_config.vocab_limit
        return limit == "off" or (limit == "auto" and not self.mask_is_stated)

    @property
    def _adapts_head(self) -> bool:
        lora = self._vllm_config.lora_config
        assert lora is not None
        if lora.target_modules is None:
            return adapts_head_by_default(lora)
        return any("lm_head" in name for name in lora.target_modules)

    def _check_shapes(
        self, adapter: LoRARequest, folder: str, shapes: Shapes
    ) -> set[int]:
        """The ids that the adapter has new rows for. Raises if it does not fit."""
        config = self._vllm_config.model_config
        rows = config.get_vocab_size()
        used = (config.vocab_padding or Padding()).start or rows
        try:
            if self._fit:
                return self._fit(self._vllm_config, folder, shapes)
            check_adapter_shapes(shapes, rows, min(used, rows), self._adapts_head)
            return set()
        except VocabRowsError as e:
            raise VLLMValidationError(
                f"Cannot serve the adapter {adapter.lora_name!r}. {e}"
            ) from None

    def _read_tokenizer(
        self, adapter: LoRARequest, folder: str
    ) -> SavedTokenizer | None:
        config = self._vllm_config.model_config
        if config.runner_type != "generate":
            return None
        own = self._saved.engine_ids
        tokenless = own.tokenless if own else frozenset()
        if not (config.vocab_limit_ids or tokenless):
            return None  # No row is left for a token to be added to.
        try:
            saved = self._saved.read(folder)
        except Exception as e:
            logger.warning_once(
                "vocab_limit masks nothing for the adapter %r, as its tokenizer may "
                "add tokens, and cannot be read. If it adds none, remove its files "
                "from the adapter's folder. Cause: %s",
                adapter.lora_name,
                repr(e),
            )
            return SavedTokenizer(TokenIds(frozenset(), config.get_vocab_size()))
        if saved and (added := tokenless - saved.ids.tokenless):
            logger.info_once(
                "The adapter %r adds tokens for the ids %s.",
                adapter.lora_name,
                format_ids(added),
            )
        return saved

    def _read_changed_ids(
        self, adapter: LoRARequest, folder: str, brought: set[int]
    ) -> frozenset[int]:
        masked = self._vllm_config.model_config.vocab_limit_ids
        if not (masked and self._follows_weights and self._adapts_head):
            return frozenset()
        if changed := read_changed_ids(folder, masked) | (brought & masked):
            source = f"the adapter {adapter.lora_name!r}"
            log_unmasked(logger, source, changed, "save the tokenizer in its folder")
        return changed


def decoder_for(
    input_processor: object, adapter: LoRARequest | None, default: TokenizerLike
) -> TokenizerLike:
    """`tokenizer_for`, for beam search, which also runs on stand-ins for an engine."""
    tokens: AdapterTokens | None = getattr(input_processor, "adapter_tokens", None)
    return tokens.tokenizer_for(adapter, default) if tokens else default


def reads_adapter_tokens(
    add_lora: Callable[[Any, LoRARequest], Awaitable[bool]],
) -> Callable[..., Coroutine[Any, Any, bool]]:
    """Decorates an async engine's `add_lora`, to refuse an adapter that cannot fit."""

    @wraps(add_lora)
    async def after_reading(engine: Any, lora_request: LoRARequest) -> bool:
        await engine.input_processor.adapter_tokens.load_async(lora_request)
        return await add_lora(engine, lora_request)

    return after_reading


def _key(adapter: LoRARequest) -> tuple[int, str]:
    return adapter.lora_int_id, adapter.lora_path


def _find_folder(path: str) -> str | None:
    """Where the adapter's files are, after a download if it is on the Hub."""
    if "/" not in path and not os.path.isdir(path):
        return None  # A stand-in for tensors that a trainer gave to the workers.
    from vllm.lora.utils import get_adapter_absolute_path  # A slow import.

    try:
        folder = get_adapter_absolute_path(path)
    except Exception:  # The workers report that, unless they have the adapter.
        return None
    return folder if os.path.isdir(folder) else None
