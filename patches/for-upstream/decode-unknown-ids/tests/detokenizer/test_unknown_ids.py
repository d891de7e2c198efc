# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""An id that has no token, such as that of a padding row, decodes to no text."""

import pytest
import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import TokenizersBackend
from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

from vllm.tokenizers.detokenizer_utils import (
    convert_ids_list_to_tokens,
    detokenize_incrementally,
)
from vllm.tokenizers.hf import get_cached_tokenizer

pytestmark = pytest.mark.skip_global_cleanup


@pytest.fixture
def with_hole():
    """A tokenizer of length 4 whose highest id is 9."""
    vocab = {"<unk>": 0, "▁one": 1, "▁two": 2, "▁nine": 9}
    tokenizer = Tokenizer(models.WordLevel(vocab, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    return get_cached_tokenizer(TokenizersBackend(tokenizer_object=tokenizer))


@pytest.mark.parametrize("unknown", [5, 100])
def test_logprob_tokens(with_hole, unknown):
    tokens = convert_ids_list_to_tokens(with_hole, [1, unknown, 9])
    assert tokens == [" one", "", " nine"]


@pytest.mark.parametrize(("token_id", "expected"), [(5, ""), (100, ""), (9, " nine")])
def test_incremental_decoding(with_hole, token_id, expected):
    _, text, _, _ = detokenize_incrementally(with_hole, [1, token_id], None, 0, 0)
    assert text == expected


def test_sentencepiece(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["one two"]),
        model_prefix=str(tmp_path / "tokenizer"),
        model_type="word",
        vocab_size=5,
    )
    tokenizer = get_cached_tokenizer(
        SentencePieceBackend(vocab_file=str(tmp_path / "tokenizer.model"))
    )
    one, two = tokenizer.convert_tokens_to_ids(["▁one", "▁two"])
    assert tokenizer.decode([one, 100, two]) == "one two"
    assert convert_ids_list_to_tokens(tokenizer, [100]) == [""]
