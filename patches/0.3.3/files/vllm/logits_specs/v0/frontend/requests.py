# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Admits a request's logits processors in the V0 engine."""

import copy
import random
from typing import TYPE_CHECKING, Any

from vllm.constraints.published_metrics import register_metrics
from vllm.constraints.waiting import Check, Overloaded, run_check, run_check_async
from vllm.containment.v0.core import BusyError
from vllm.limits.settings import check_limits
from vllm.logits_specs import LogitsSpecError, Registry, Vocabulary
from vllm.logits_specs.admission import Admission
from vllm.logits_specs.admitted import Admitted
from vllm.logits_specs.catalog import catalog
from vllm.logits_specs.runtime.callables import (
    Processor,
)
from vllm.logits_specs.runtime.live import LiveProcessor
from vllm.logits_specs.runtime.randomness import Seed
from vllm.logits_specs.v0.worker.sampler_stage import RequestProcessors, SharedProcessor

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.sampling_params import SamplingParams
    from vllm.transformers_utils.tokenizer import TokenizerGroup


__all__ = ["LogitsSpecAdmission", "register_metrics"]


class LogitsSpecAdmission(Admission):
    def __init__(self, config: "ModelConfig", tokenizers: "TokenizerGroup") -> None:
        check_limits()
        self._config, self._has_adapters = config, tokenizers.enable_lora
        self._fresh_seeds = random.Random(config.seed)
        # No other EOS ids: this engine stops only at the tokenizer's.
        vocabulary = Vocabulary(config.get_vocab_size(), lambda: tokenizers.tokenizer)
        registry = Registry(vocabulary, config.allowed_logits_processors or ())
        super().__init__(
            registry, config.model, crosses_processes=False, allow_pickle=True
        )

    def catalog(self) -> dict[str, Any]:
        """The names that a spec may use, with their arguments."""
        return catalog(self.registry)

    def wrap_live(self, processor: Processor) -> LiveProcessor:
        return SharedProcessor(processor)

    def admit_params(self, params: "SamplingParams") -> "SamplingParams":
        """`params`, or a shallow copy with checked processors.

        Raises `LogitsSpecError`, or `BusyError` if they cannot be checked now.
        """
        return run_check(self._check(params)) if _is_unchecked(params) else params

    async def admit_async(self, params: "SamplingParams") -> "SamplingParams":
        """`admit_params` without blocking the event loop."""
        if not _is_unchecked(params):
            return params
        return await run_check_async(self._check(params), BusyError)

    def _check(self, params: "SamplingParams") -> Check["SamplingParams"]:
        # An adapter may have tokens for masked ids, and it is not known here.
        masked = set(() if self._has_adapters else self._config.masked_token_ids)
        try:
            admitted = yield from self.check(params.logits_processors, masked)
        except Overloaded as e:
            raise BusyError(str(e)) from None
        if params.use_beam_search and any(isinstance(e, dict) for e in admitted):
            raise LogitsSpecError("Logits specs are not supported with beam search.")
        params = copy.copy(params)
        # Upstream's annotation knows only callables.
        params.logits_processors = admitted  # type: ignore[assignment]
        return params

    def start(self, params: "SamplingParams") -> None:
        """Attach the processors to `params`, the request's own copy."""
        if params.logits_processors:
            seed = Seed.of(params.seed, self._fresh_seeds)
            params.running_processors = RequestProcessors(
                self.registry, params.logits_processors, seed
            )


def _is_unchecked(params: "SamplingParams") -> bool:
    processors: object = params.logits_processors
    return bool(processors) and not isinstance(processors, Admitted)
