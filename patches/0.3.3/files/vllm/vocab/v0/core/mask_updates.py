# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The engines' methods to read the vocabulary mask, and to update it."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch

from vllm.logger import init_logger
from vllm.lora.request import LoRARequest
from vllm.vocab.limit import log_unmasked, mask_candidates
from vllm.vocab.padding_watch import REQUESTS_BETWEEN_LOOKS, PaddingWatch
from vllm.vocab.rows import Padding
from vllm.vocab.token_sets import TokenIds
from vllm.vocab.v0.config.apply_limit import configured_eos_ids
from vllm.vocab.v0.config.model_size import set_row_policy
from vllm.vocab.v0.core.adapter_tokens import adapter_token_ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from vllm.config import LoRAConfig, ModelConfig
    from vllm.transformers_utils.tokenizer import TokenizerGroup

logger = init_logger(__name__)


class VocabMaskWorkerMixin:
    """`Worker`'s methods for the vocabulary mask. Each rank has a part of the rows."""

    model_config: "ModelConfig"
    model_runner: Any
    _padding_watch: PaddingWatch

    def set_vocab_mask(self, masked: list[int], padding: Padding) -> None:
        """Set the sampler's mask, and the embedding layers' rule for updates."""
        config, runner = self.model_config, self.model_runner
        config.masked_token_ids, config.vocab_padding = masked, padding
        runner.masked_token_ids = (
            torch.tensor(masked, device=runner.device) if masked else None
        )
        set_row_policy(runner.model, config)

    def watch_padding(self, ids: frozenset[int]) -> None:
        shards = [
            (layer, range(layer.vocab_start_index, layer.vocab_end_index))
            for layer in self.model_runner.model.modules()
            if hasattr(layer, "vocab_start_index") and layer.org_vocab_size > max(ids)
        ]
        self._padding_watch = PaddingWatch(ids, shards)

    def changed_padding(self) -> frozenset[int]:
        """The watched ids whose rows have changed on this rank."""
        return self._padding_watch.changed_ids() or frozenset()


class VocabMaskMixin:
    """`LLMEngine`'s methods for the vocabulary mask.

    The engine shares its process with the only worker that samples.
    """

    model_config: "ModelConfig"
    lora_config: "LoRAConfig | None"
    tokenizer: "TokenizerGroup"
    has_unfinished_requests: Callable[[], bool]
    _run_workers: Callable[..., Any]

    _watched = frozenset[int]()
    """The ids that are masked unless a trainer writes to their rows."""
    _requests_since_look = 0
    _has_logged = False

    def watch_vocab_weights(self) -> None:
        """Start watching the padding rows. Call it once the model is loaded."""
        config = self.model_config
        if config.vocab_limit in ("auto", "off"):
            padding = dataclasses.replace(config.vocab_padding, may_have_grown=True)
            self._run_workers("set_vocab_mask", config.masked_token_ids, padding)
            self._watched = frozenset(config.masked_token_ids)
        if self._watched:
            self._run_workers("watch_padding", self._watched)

    def refresh_vocab_mask(self) -> None:
        """Unmask changed padding rows, if a look is due. Call it before each request.

        Trainers write to the model without any call to the engine.
        """
        self._requests_since_look += 1
        is_due = self._requests_since_look >= REQUESTS_BETWEEN_LOOKS
        if is_due or not self.has_unfinished_requests():
            self._requests_since_look = 0
            self._compare_weights()

    def get_masked_token_ids(
        self, lora_request: LoRARequest | None = None
    ) -> list[int]:
        """The ids that are never sampled, in order, for the model or for an adapter."""
        if not self.has_unfinished_requests():  # Else a step may be under way.
            self._compare_weights()
        config, own = self.model_config, []
        if lora_request is not None and self.lora_config is not None:
            own = adapter_token_ids(
                config, self.lora_config, self.tokenizer, lora_request
            )
        return sorted(set(config.masked_token_ids).difference(own))

    def set_tokenizer(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        """Encode, decode and mask by this tokenizer from now on."""
        config = self.model_config
        size, limit = config.get_vocab_size(), config.vocab_limit
        ids, eos = TokenIds.of(tokenizer, size), configured_eos_ids(config)
        masked = config.masked_token_ids
        if limit in ("auto", "tokenizer"):
            known = self._watched.union(masked)
            masked = mask_candidates(limit, size, ids.tokenless, eos, logger, known)
        self._set_mask(masked, Padding.above(ids.end, limit, eos))
        self._watched = frozenset()
        self.tokenizer.tokenizer = tokenizer

    def _compare_weights(self) -> None:
        """Unmask the rows that differ on any rank from those that were loaded."""
        if not self._watched:
            return
        trained = frozenset[int]().union(*self._run_workers("changed_padding"))
        if trained and not self._has_logged:
            self._has_logged = True
            log_unmasked(logger, "a weight update", trained, "call set_tokenizer")
        config, masked = self.model_config, self._watched - trained
        if masked != set(config.masked_token_ids):
            self._set_mask(masked, config.vocab_padding)

    def _set_mask(self, masked: Iterable[int], padding: Padding) -> None:
        """Send the mask to all workers.

        The first worker shares the engine's config, so that changes too.
        """
        self._run_workers("set_vocab_mask", sorted(masked), padding)
