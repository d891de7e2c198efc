# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`LLM`'s methods to read the vocabulary mask, and to update it."""

from vllm.entrypoints.common.offline import OfflineInferenceMixin
from vllm.lora.request import LoRARequest
from vllm.vocab.v1.frontend.mask_copy import TokenizerOrFolder


class VocabMaskOfflineMixin(OfflineInferenceMixin):
    def get_masked_token_ids(
        self, lora_request: LoRARequest | None = None
    ) -> list[int]:
        """The ids that are never sampled, in order, for the model or for an adapter.

        To reproduce the engine's logprobs, set these logits to -inf before the softmax.
        Prompt logprobs are not masked.
        """
        return self.llm_engine.get_masked_token_ids(lora_request)

    def update_vocab_mask(self, tokenizer: TokenizerOrFolder) -> None:
        """Mask by this tokenizer on every rank, and decode the tokens that it adds.

        From then on padding stays masked, even if an update changes its rows, so call
        it whenever the tokenizer grows. Raises, and changes nothing, if the tokenizer
        cannot be read.

        Args:
            tokenizer: A transformers tokenizer, or a folder that holds one.

        """
        self.llm_engine.update_vocab_mask(tokenizer)
