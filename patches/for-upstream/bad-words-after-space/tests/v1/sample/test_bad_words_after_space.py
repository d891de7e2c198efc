# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Bad words that have another number of tokens after a space."""

import pytest

from vllm import SamplingParams, envs
from vllm.limits.v1.config.bad_words import room_for_bad_words
from vllm.tokenizers import get_tokenizer

pytestmark = pytest.mark.skip_global_cleanup


@pytest.fixture(scope="module")
def tokenizer():
    return get_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")


def banned_texts(tokenizer, words):
    params = SamplingParams(bad_words=words)
    params.update_from_tokenizer(tokenizer)
    return [tokenizer.decode(ids) for ids in params.bad_words_token_ids]


@pytest.mark.parametrize(
    ("word", "texts"),
    [
        ("mosquito", ["mosquito", " mosquito"]),
        ("Paris", ["Paris", " Paris"]),
        ("123", ["123"]),
    ],
)
def test_each_form_is_banned_once(tokenizer, word, texts):
    assert banned_texts(tokenizer, [word]) == texts


def test_the_added_forms_do_not_count_against_the_limit(tokenizer):
    words = [f"mosquito{i}" for i in range(envs.VLLM_MAX_NUM_BAD_WORDS)]
    assert len(banned_texts(tokenizer, words)) == 2 * len(words) <= room_for_bad_words()
