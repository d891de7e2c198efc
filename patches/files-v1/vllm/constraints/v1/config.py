# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What the engine's configuration means for constraints and logits processors."""

from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from vllm.constraints.vocabulary import Vocabulary
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.vocab.limit import merge_eos_ids

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_vocabularies: WeakValueDictionary[int, Vocabulary] = WeakValueDictionary()
"""By the `id` of their `ModelConfig`, which each keeps alive."""


def make_vocabulary(vllm_config: "VllmConfig") -> Vocabulary:
    """The model's vocabulary. Its tokenizer is loaded when something needs it.

    It has no masked ids: those depend on the request's adapter, and on updates. Callers
    with the same model's configuration share it, and so its tables.
    """
    config = vllm_config.model_config
    made = Vocabulary(
        config.get_vocab_size(),
        partial(cached_tokenizer_from_config, config),
        # Only those that the engine stops at: config.json's may be stale.
        lambda: merge_eos_ids(config.try_get_generation_config().get("eos_token_id")),
    )
    return _vocabularies.setdefault(id(config), made)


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
