"""`bad_words` whose tokens after a space are fewer or more than without it."""

import pytest
from transformers import AutoTokenizer

from checkpoints import make_tokenizer
from engines import engine, greedy
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.tokenizers import get_tokenizer

TOKENIZER = make_tokenizer(1100, style="bytes")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


TEXTS = [TOKENIZER.decode(i) for i in range(259, 1100)]
SHORTER = [
    text[1:]
    for text in TEXTS
    if text[0] == " " and text.isascii() and len(encode(text)) < len(encode(text[1:]))
]
"""Like "mosquito": one token after a space, and more without."""


@pytest.fixture(scope="module")
def llm(checkpoint):
    with engine(checkpoint(1100, 1100, 1100, style="bytes")) as llm:
        yield llm


def written(llm, word, bad_words):
    """The one token that is generated if the word after a space is the favourite."""
    (token,) = encode(f" {word}")
    only = {"allowed_token_ids": [token, 77], "logit_bias": {token: 100.0}}
    return TOKENIZER.decode(greedy(llm, count=1, bad_words=bad_words, **only))


def test_a_word_that_is_shorter_after_a_space(llm):
    word, other = SHORTER[:2]
    assert written(llm, word, [other]) == f" {word}"
    assert written(llm, word, [word]) != f" {word}"


def test_a_request_at_both_of_upstreams_limits_is_served(llm):
    words = SHORTER[:127]
    filler = "~" * (1024 - sum(len(encode(word)) for word in words))
    assert len(words) == 127 and len(encode(filler)) == len(filler)
    assert written(llm, words[-1], [filler, *words]) != f" {words[-1]}"
    with pytest.raises(VLLMValidationError, match="1025.* 1024"):
        written(llm, words[-1], [f"{filler}~", *words])


@pytest.mark.once
def test_both_forms_and_nothing_else_are_banned_in_a_real_vocabulary():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    words = ["mosquito", "Paris", "ization", "New York", "123", " elephant"]
    params = SamplingParams(bad_words=words)
    params.update_from_tokenizer(get_tokenizer(SMOL))
    banned = params.bad_words_token_ids
    texts = [tokenizer.decode(ids) for ids in banned]
    assert {text.strip() for text in texts} == {word.strip() for word in words}
    assert " mosquito" in texts and " 123" not in texts  # That ends in "123".
    for word in words:
        ids = tokenizer.encode(f" {word.strip()}", add_special_tokens=False)
        assert any(ids[-len(form) :] == form for form in banned)
