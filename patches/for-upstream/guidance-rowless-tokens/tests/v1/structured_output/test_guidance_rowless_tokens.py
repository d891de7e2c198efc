# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The guidance backend, with a tokenizer that is longer than the model."""

import pytest
from transformers import AutoTokenizer

from vllm.config import StructuredOutputsConfig, VllmConfig
from vllm.v1.structured_output.backend_guidance import GuidanceBackend
from vllm.v1.structured_output.backend_types import StructuredOutputOptions

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 49152

pytestmark = pytest.mark.skip_global_cleanup


@pytest.mark.parametrize(
    ("rows", "added"),
    [(TOKENS, ["alphaone", "alphatwo"]), (TOKENS - 32, [])],
    ids=["added", "merged"],
)
def test_tokens_without_rows_are_left_out(rows, added):
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.add_tokens(added)
    size = len(tokenizer)
    word = tokenizer.decode([size - 1])
    config = VllmConfig(
        structured_outputs_config=StructuredOutputsConfig(backend="guidance")
    )
    backend = GuidanceBackend(config, tokenizer=tokenizer, vocab_size=rows)
    grammar = backend.compile_grammar(StructuredOutputOptions.REGEX, word)

    # The last token's text can still be spelled, with tokens that have rows.
    ids = backend.ll_tokenizer.tokenize_str(word)
    assert max(ids) < rows and tokenizer.decode(ids) == word
    assert grammar.accept_tokens("request", ids)
    assert backend.ll_tokenizer.vocab_size == rows
    assert len(tokenizer) == size
