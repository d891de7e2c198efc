"""The rules for sizes. The tokenizer has the ids below `END`."""

import logging

import pytest
import torch

from tiny import PIECES, SIZE, Tokenizer
from vllm.vocab.limit import MAX_PADDING_ROWS, select_masked_ids
from vllm.vocab.rows import Padding, RowPolicy, VocabRowsError, choose_vocab_size
from vllm.vocab.token_ids import format_ids

END = len(PIECES)
PADDING = Padding.find(Tokenizer(), "auto", [])


def masked(limit, size, tokenizer, eos=()):
    return select_masked_ids(limit, size, tokenizer, eos, logging.getLogger())


def test_holes_and_padding_are_masked_but_no_eos():
    found = masked("auto", SIZE, Tokenizer(holes=[7, 8]), eos=[END + 1])
    assert format_ids(found) == f"7-8, {END}, {END + 2}-{SIZE - 1}"


def test_auto_leaves_what_may_be_codes():
    most = END + MAX_PADDING_ROWS
    assert masked("auto", most, Tokenizer()) == list(range(END, most))
    assert masked("auto", most + 1, Tokenizer()) == []
    assert masked("tokenizer", most + 1, Tokenizer()) == list(range(END, most + 1))


@pytest.mark.parametrize("config", [END - 5, SIZE, SIZE + 32])
def test_the_checkpoints_rows_count(config):
    rows = {"embed": SIZE + 8, "head": SIZE}
    assert choose_vocab_size(config, rows, Tokenizer(), PADDING) == SIZE


def test_tokens_without_rows_are_named():
    with pytest.raises(VocabRowsError, match=f"1 tokens have none: 'é' .ids {END - 1}"):
        choose_vocab_size(END, {"head": END - 1}, Tokenizer(), PADDING)


@pytest.mark.parametrize("rows", [END, SIZE, SIZE + 9])
def test_a_tensor_with_other_padding_is_fitted(device, rows):
    policy = RowPolicy(SIZE, PADDING, frozenset(range(END, SIZE)))
    weight = torch.rand(rows, 4, device=device) + 1
    fitted = policy.fit("head", weight, 0, SIZE, SIZE)
    assert fitted.shape == (SIZE, 4) and fitted[:rows].equal(weight[:SIZE])
    assert not fitted[rows:].any()


@pytest.mark.parametrize(
    ("rows", "cause"), [(END - 1, "not known to be padding"), (END, "could be sampled")]
)
def test_rows_that_matter_are_never_made_up(rows, cause):
    with pytest.raises(VocabRowsError, match=cause):
        RowPolicy(SIZE, PADDING).fit("head", torch.ones(rows, 4), 0, SIZE, SIZE)
