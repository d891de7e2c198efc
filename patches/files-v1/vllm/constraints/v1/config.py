# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What the engine's configuration means for constraints and logits processors."""

import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar
from weakref import WeakValueDictionary

from cachetools import LRUCache

from vllm.compat import end_of_turn_id
from vllm.constraints.vocabulary import Vocabulary
from vllm.tokenizers import TokenizerLike, cached_tokenizer_from_config
from vllm.vocab.padding import merge_eos_ids

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

_Made = TypeVar("_Made")

_MOST_TOKENIZERS = 8
"""Each has its tables in every process, and a trial process in each front end."""

_vocabularies: WeakValueDictionary[object, Vocabulary] = WeakValueDictionary()
"""By their recipe and the `id` of their `ModelConfig`, which each keeps alive."""


class Recipe(Hashable, Protocol):
    """Stands for an adapter's own tokenizer. Equal ones make equal tokenizers."""

    @property
    def eos_ids(self) -> tuple[int, ...]: ...

    def build(self, config: "ModelConfig") -> TokenizerLike: ...


def recipe_of(params: object) -> Recipe | None:
    """That of a request's `SamplingParams`; None if it uses the engine's tokenizer."""
    return getattr(params, "_adapter_tokenizer", None)


class PerTokenizer(Generic[_Made]):
    """Keeps what `make` returned for the latest recipes. It is thread-safe."""

    def __init__(self, make: Callable[[Recipe], _Made]) -> None:
        self._make = make
        self._made: LRUCache[Recipe, _Made] = LRUCache(_MOST_TOKENIZERS)
        self._lock = threading.Lock()

    def __getitem__(self, recipe: Recipe) -> _Made:
        with self._lock:
            if recipe not in self._made:
                self._made[recipe] = self._make(recipe)
            return self._made[recipe]


def make_vocabulary(
    vllm_config: "VllmConfig", recipe: Recipe | None = None
) -> Vocabulary:
    """The model's vocabulary, or an adapter's. It loads its tokenizer when needed.

    It has no masked ids: those depend on the request's adapter, and on updates. Callers
    with the same model's configuration share it, and so its tables.
    """
    config = vllm_config.model_config
    load = partial(recipe.build if recipe else cached_tokenizer_from_config, config)

    def eos_ids() -> set[int]:
        # Only those that the engine stops at: config.json's may be stale.
        listed = config.try_get_generation_config().get("eos_token_id")
        own = recipe.eos_ids if recipe else ()
        return {*merge_eos_ids(listed, end_of_turn_id(load())), *own}

    made = Vocabulary(config.get_vocab_size(), load, eos_ids)
    return _vocabularies.setdefault((id(config), recipe), made)


def unsupported_feature(vllm_config: "VllmConfig") -> str | None:
    """The name of a setting that rules processors out, or None.

    Under these, a sequence is not sampled token by token on one rank.
    """
    if vllm_config.model_config.is_diffusion:
        return "diffusion models"
    if vllm_config.parallel_config.enable_batch_sharded_sampling:
        return "batch-sharded sampling"
    if vllm_config.parallel_config.prefill_context_parallel_size > 1:
        return "prefill context parallelism"
    return None
