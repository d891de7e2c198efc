# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs an entry point with the renderer of its request's adapter.

An entry point finds its tokenizer through `self`, in many places. So an adapter that
has its own gets a shallow copy of the entry point, which shares all other state.
"""

import asyncio
import copy
from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast
from weakref import WeakKeyDictionary

from vllm import envs
from vllm.compat import operators_template
from vllm.logger import init_logger
from vllm.lora.request import LoRARequest
from vllm.renderers import BaseRenderer
from vllm.vocab.v1.frontend.adapter_renderers import AdapterRenderers

if TYPE_CHECKING:
    from vllm.entrypoints.common.offline import OfflineInferenceMixin

logger = init_logger(__name__)

_Offline = TypeVar("_Offline", bound="OfflineInferenceMixin")
_Route = TypeVar("_Route", bound=Callable[..., Coroutine[Any, Any, Any]])
_Search = TypeVar("_Search", bound=Callable[..., list[Any]])

_merges_inline_system: WeakKeyDictionary[BaseRenderer, bool] = WeakKeyDictionary()


def for_adapter(llm: _Offline, adapter: LoRARequest | None) -> _Offline:
    """`llm`, or a copy that renders as the adapter was trained."""
    if adapter is None or not (renderers := _renderers_of(llm.llm_engine)):
        return llm
    renderers.load(adapter)
    if (renderer := renderers.renderer_for(adapter)) is renderers.renderer_for(None):
        return llm
    view = copy.copy(llm)
    view.renderer = renderer
    _warn_of_template(renderers, adapter, getattr(llm, "chat_template", None))
    return view


def by_adapter_tokenizer(beam_search: _Search) -> _Search:
    """Decorates the offline `beam_search`, to search once for each tokenizer."""

    @wraps(beam_search)
    def in_groups(
        llm: Any,
        prompts: list[Any],
        params: Any,
        lora_request: Any = None,
        use_tqdm: bool = False,
        concurrency_limit: int | None = None,
        priority: Any = None,
    ) -> list[Any]:
        options = use_tqdm, concurrency_limit
        if lora_request is None:
            return beam_search(llm, prompts, params, None, *options, priority)
        adapters = llm._lora_request_to_seq(lora_request, len(prompts))
        priorities = llm._priority_to_seq(priority, len(prompts))
        groups: defaultdict[BaseRenderer, list[int]] = defaultdict(list)
        for place, adapter in enumerate(adapters):
            groups[for_adapter(llm, adapter).renderer].append(place)
        outputs: dict[int, Any] = {}
        for places in groups.values():
            given, own, ranks = (
                [each[i] for i in places] for each in (prompts, adapters, priorities)
            )
            view = for_adapter(llm, own[0])
            found = beam_search(view, given, params, own, *options, ranks)
            outputs.update(zip(places, found, strict=True))
        return [outputs[place] for place in sorted(outputs)]

    return cast(_Search, in_groups)


def adapter_eos_ids(engine: object, adapters: Sequence[LoRARequest | None]) -> set[int]:
    """The ids that also end beams, for adapters that share a tokenizer."""
    renderers = _renderers_of(engine)
    return {*renderers.eos_ids(adapters[0])} if renderers and adapters else set()


def with_adapter_tokenizer(route: _Route) -> _Route:
    """Decorates a serving class's method, whose request may name an adapter."""

    @wraps(route)
    async def as_trained(serving: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        return await route(await _view(serving, request), request, *args, **kwargs)

    return cast(_Route, as_trained)


async def _view(serving: Any, request: Any) -> Any:
    """`serving`, or a copy for the request's adapter."""
    renderers = _renderers_of(getattr(serving, "models", None))
    if renderers is None or getattr(serving, "_adapter", None):
        return serving
    if (adapter := await _find_adapter(serving, request.model)) is None:
        return serving
    await renderers.load_async(adapter)
    if (renderer := renderers.renderer_for(adapter)) is renderers.renderer_for(None):
        return serving
    view = copy.copy(serving)
    view.renderer, view._adapter = renderer, adapter
    if derenderer := getattr(serving, "online_derenderer", None):
        eos_ids = renderers.eos_ids(adapter)
        view.online_derenderer = derenderer.with_renderer(renderer, eos_ids)
    if online := getattr(serving, "online_renderer", None):
        view.online_renderer = copy.copy(online)
        view.online_renderer.renderer = renderer
        _warn_of_template(renderers, adapter, operators_template(online))
    merges = getattr(serving, "_merge_inline_system", True)
    if not merges and renderers.has_template(adapter):
        view._merge_inline_system = await _must_merge(view.online_renderer)
    return view


async def _find_adapter(serving: Any, name: str | None) -> LoRARequest | None:
    models = serving.models
    is_known = name in models.lora_requests or serving._is_model_supported(name)
    if not is_known and envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING:
        await models.resolve_lora(name)  # The route reports a failure.
    return models.lora_requests.get(name)


async def _must_merge(online: Any) -> bool:
    """Whether the template takes a system message only as the first."""
    from vllm.entrypoints.anthropic.serving import AnthropicServingMessages  # A circle.

    if online.renderer not in _merges_inline_system:
        probe = AnthropicServingMessages._should_merge_inline_system
        _merges_inline_system[online.renderer] = await asyncio.to_thread(probe, online)
    return _merges_inline_system[online.renderer]


def _renderers_of(holder: object) -> AdapterRenderers | None:
    """None where only a stand-in for an engine, or no engine, serves."""
    found = getattr(getattr(holder, "input_processor", None), "adapter_tokens", None)
    return found if isinstance(found, AdapterRenderers) else None


def _warn_of_template(
    renderers: AdapterRenderers, adapter: LoRARequest, operators: str | None
) -> None:
    if operators is not None and renderers.has_template(adapter):
        logger.warning_once(
            "The adapter %r has its own chat template, but gets the one that the "
            "engine was started with. To use its own, remove --chat-template.",
            adapter.lora_name,
        )
