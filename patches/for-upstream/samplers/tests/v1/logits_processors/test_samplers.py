# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Samplers' body fields become specs, which change the scores."""

import pytest
import torch
from transformers import AutoTokenizer

from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.exceptions import VLLMValidationError
from vllm.logits_specs.testing import ProcessorTester

pytestmark = pytest.mark.skip_global_cleanup


@pytest.fixture(scope="module")
def tester():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return ProcessorTester(AutoTokenizer.from_pretrained(model))


@pytest.mark.parametrize(
    ("fields", "best"),
    [
        ({"typical_p": 1, "top_n_sigma": 1}, 500),
        ({"dry_multiplier": 5}, 501),
        ({"no_repeat_ngram_size": 2}, 501),
        ({"xtc_probability": 1, "xtc_threshold": 0.2}, 501),
    ],
)
def test_the_best_token(tester, fields, best):
    specs = CompletionRequest(prompt="Hi", **fields).logits_processors
    logits = torch.zeros(49152)
    logits[500], logits[501] = 20, 19.5
    assert tester.logits_after(specs, prompt=[500] * 4, logits=logits).argmax() == best


def test_a_value_out_of_range():
    with pytest.raises(VLLMValidationError, match="from 0 to 1"):
        CompletionRequest(prompt="Hi", xtc_probability=2)
