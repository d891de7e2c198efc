# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The engines' methods to read the vocabulary mask, and to update it."""

from typing import TYPE_CHECKING, Any

import torch

from vllm.engine.adapter_tokens import adapter_token_ids
from vllm.engine.vocab_limit import configured_eos_ids
from vllm.engine.vocab_rows import set_row_policy
from vllm.logger import init_logger
from vllm.lora.request import LoRARequest
from vllm.vocab.limit import mask_candidates
from vllm.vocab.rows import Padding
from vllm.vocab.token_ids import TokenIds

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from vllm.config import LoRAConfig, ModelConfig
    from vllm.transformers_utils.tokenizer import TokenizerGroup

logger = init_logger(__name__)


class VocabMaskMixin:
    """For `LLMEngine`, which shares its process with the only worker that samples."""

    model_config: "ModelConfig"
    lora_config: "LoRAConfig | None"
    tokenizer: "TokenizerGroup"
    driver_worker: Any

    def get_masked_token_ids(
        self, lora_request: LoRARequest | None = None
    ) -> list[int]:
        """The ids that are never sampled, in order, for the model or for an adapter."""
        config, own = self.model_config, []
        if lora_request is not None and self.lora_config is not None:
            own = adapter_token_ids(
                config, self.lora_config, self.tokenizer, lora_request
            )
        return sorted(set(config.masked_token_ids).difference(own))

    def set_tokenizer(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        """Encode, decode and mask by this tokenizer from now on."""
        config, runner = self.model_config, self.driver_worker.model_runner
        size, limit = config.get_vocab_size(), config.vocab_limit
        ids, eos = TokenIds.of(tokenizer, size), configured_eos_ids(config)
        if limit in ("auto", "tokenizer"):
            known = frozenset(config.masked_token_ids)
            masked = mask_candidates(limit, size, ids.tokenless, eos, logger, known)
            config.masked_token_ids = sorted(masked)
            runner.masked_token_ids = (
                torch.tensor(masked, device=runner.device) if masked else None
            )
        config.vocab_padding = Padding.above(ids.end, limit, eos)
        set_row_policy(runner.model, config)
        self.tokenizer.tokenizer = tokenizer
