# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Gives an adapter's requests the adapter's tokenizer, chat template and EOS ids."""

import asyncio
import dataclasses
import hashlib
import json
import threading
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from cachetools import LRUCache

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.lora.request import LoRARequest
from vllm.pooling_params import PoolingParams
from vllm.renderers import BaseRenderer
from vllm.sampling_params import SamplingParams
from vllm.tokenizers import TokenizerLike
from vllm.tokenizers.hf import HfTokenizer
from vllm.vocab.v1.frontend.adapter_tokens import AdapterTokens, Fit
from vllm.vocab.v1.frontend.own_tokenizers import OwnTokenizer, OwnTokenizers
from vllm.vocab.v1.saved_tokenizers import SavedTokenizer, digest_of_tokenizer
from vllm.vocab.v1.tokenizer_settings import SETTINGS_FILES

logger = init_logger(__name__)

_Params = TypeVar("_Params", bound=SamplingParams | PoolingParams)
_Tokenizer = TypeVar("_Tokenizer", bound=TokenizerLike | None)


@dataclass(frozen=True)
class _Served:
    """Shared by the adapters whose tokenizers differ from the base's in one way."""

    own: OwnTokenizer
    renderer: BaseRenderer


@dataclass(frozen=True)
class _Reading:
    folder: str | None = None
    version: object = None
    served: _Served | None = None


class AdapterRenderers(AdapterTokens):
    """It has a renderer for each distinct tokenizer of the adapters that it knows."""

    def __init__(
        self, vllm_config: VllmConfig, renderer: BaseRenderer, *, fit: Fit | None = None
    ) -> None:
        decodes = not isinstance(renderer.tokenizer, HfTokenizer)  # Or a renderer does.
        super().__init__(vllm_config, decodes=decodes, fit=fit)
        self._renderer = renderer
        self._by_files: LRUCache[bytes, tuple[_Served | None, list[str]]] = LRUCache(8)
        self._by_content: WeakValueDictionary[object, _Served] = WeakValueDictionary()
        self._reading = threading.Lock()

    def admit(self, params: _Params, adapter: LoRARequest) -> _Params:
        """A shallow copy of `params` that also has the recipe of its tokenizer."""
        admitted = super().admit(params, adapter)
        if isinstance(admitted, SamplingParams):
            reading = self._last_reading(adapter)
            recipe = reading.served.own.recipe if reading.served else None
            if recipe and recipe.digest:  # Another adapter's folder may be gone.
                recipe = dataclasses.replace(recipe, folder=reading.folder or "")
            admitted._adapter_tokenizer = recipe
        return admitted

    def renderer_for(self, adapter: LoRARequest | None) -> BaseRenderer:
        """What renders the adapter's prompts, as `load` last found it."""
        served = self._last_reading(adapter).served
        return served.renderer if served else self._renderer

    def eos_ids(self, adapter: LoRARequest | None) -> tuple[int, ...]:
        """The ids that end its requests, beside those of the model's configuration."""
        served = self._last_reading(adapter).served
        return served.own.recipe.eos_ids if served and served.own.recipe else ()

    def has_template(self, adapter: LoRARequest) -> bool:
        """Whether the adapter has a chat template of its own."""
        served = self._last_reading(adapter).served
        return bool(served and served.own.templates)

    def tokenizer_for(
        self, adapter: LoRARequest | None, default: _Tokenizer
    ) -> _Tokenizer | TokenizerLike:
        served = self._last_reading(adapter).served
        if default is None or served is None:
            return super().tokenizer_for(adapter, default)
        if served.own.adds_tokens or self.base_decoder is None:
            return served.renderer.get_tokenizer()
        return self.base_decoder

    def load(self, adapter: LoRARequest) -> SavedTokenizer | None:
        saved = super().load(adapter)
        if self._is_behind(adapter):
            with self._reading:
                known = self._loaded(adapter)
                served = self._serve(adapter, known.folder) if known.folder else None
            reading = _Reading(known.folder, known.version, served)
            with self._lock:
                self._readings[adapter.lora_int_id, adapter.lora_path] = reading
        return saved

    async def load_async(self, adapter: LoRARequest) -> None:
        await super().load_async(adapter)
        if self._is_behind(adapter):  # Another request's `load` is still under way.
            loop = asyncio.get_running_loop()
            await loop.run_in_executor(self._thread, self.load, adapter)

    @cached_property
    def _readings(self) -> LRUCache[tuple[int, str], _Reading]:
        return LRUCache(self._known.maxsize)

    @cached_property
    def _own(self) -> OwnTokenizers:
        return OwnTokenizers(self._vllm_config)

    def _last_reading(self, adapter: LoRARequest | None) -> _Reading:
        if adapter is None:
            return _Reading()
        key = adapter.lora_int_id, adapter.lora_path
        with self._lock:
            return self._readings.get(key, _Reading())

    def _is_behind(self, adapter: LoRARequest) -> bool:
        return self._loaded(adapter).version != self._last_reading(adapter).version

    def _serve(self, adapter: LoRARequest, folder: str) -> _Served | None:
        """None if the engine's renderer serves the adapter."""
        is_generative = self._vllm_config.model_config.runner_type == "generate"
        if self._renderer.tokenizer is None or not is_generative:
            return None
        try:
            if not (key := digest_of_tokenizer(folder, SETTINGS_FILES)):
                return None
            if key not in self._by_files:
                own, left_out = self._own.read(folder)
                self._by_files[key] = self._shared(own) if own else None, left_out
            served, left_out = self._by_files[key]
        except Exception as e:
            logger.warning_once(
                "The adapter %r gets the base model's tokenizer, chat template and EOS "
                "ids, as its own cannot be used: %s. To use them, start the engine "
                "with --tokenizer.",
                adapter.lora_name,
                str(e).rstrip("."),
            )
            return None
        if left_out:
            logger.warning_once(
                "A part of the tokenizer of the adapter %r is not used: %s.",
                adapter.lora_name,
                ", and ".join(left_out),
            )
        return served

    def _shared(self, own: OwnTokenizer) -> _Served:
        key = own.recipe, json.dumps(own.templates)
        if (served := self._by_content.get(key)) is None:
            served = self._by_content[key] = _Served(own, self._new_renderer(own))
        return served

    def _new_renderer(self, own: OwnTokenizer) -> BaseRenderer:
        assert isinstance(own.tokenizer, HfTokenizer)
        renderer = self._renderer.with_tokenizer(own.tokenizer)
        tokenizer: Any = renderer.tokenizer
        engines: Any = self._renderer.tokenizer
        # vLLM finds a processor by this name, so it is never the adapter's folder.
        tokenizer.name_or_path = engines.name_or_path
        tokenizer.chat_template = engines.chat_template
        if templates := own.templates:
            text = json.dumps(templates).encode()
            tokenizer.name_or_path += f"#{hashlib.sha256(text).hexdigest()[:16]}"
            has_names = templates.keys() != {"default"}
            tokenizer.chat_template = templates if has_names else templates["default"]
            tokenizer.has_adapter_template = True
        return renderer


def use_adapter_eos(params: SamplingParams) -> None:
    """Make the adapter's EOS the request's. The base model's still end it too."""
    if (recipe := params._adapter_tokenizer) and (ids := recipe.eos_ids):
        params.update_from_generation_config({"eos_token_id": ids}, ids[0])
