"""The rules for sizes. The tokenizer has the ids below `END`."""

import logging
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tiny import EOS, PIECES, SIZE, Tokenizer
from vllm.vocab.adapter_mask import AdapterMask
from vllm.vocab.id_ranges import format_ids
from vllm.vocab.limit import mask_candidates, select_masked_ids
from vllm.vocab.padding import looks_like_padding
from vllm.vocab.rows import Padding, RowPolicy, choose_vocab_size
from vllm.vocab.tensors import VocabRowsError

END = len(PIECES)
PADDING = Padding.find(Tokenizer(), "auto", [])


def masked(limit, size, tokenizer, eos=()):
    return select_masked_ids(limit, size, tokenizer, eos, logging.getLogger())


def test_holes_and_padding_are_masked_but_no_eos():
    found = masked("auto", SIZE, Tokenizer(holes=[7, 8]), eos=[END + 1])
    assert format_ids(found) == f"7-8, {END}, {END + 2}-{SIZE - 1}"


PADDED = {
    "one spare row": (32002, 32003),
    "Pythia": (50277, 50304),
    "GPT-J": (50257, 50400),
    "Phi-2": (50295, 51200),
    "small Qwen2.5": (151665, 151936),
    "large Qwen2.5": (151665, 152064),
    "DeepSeek-V3": (128815, 129280),
    "gpt-oss": (200019, 201088),
    "round tokens, rounded up": (32000, 32768),
}
TRAINED = {
    "Whisper": (50364, 51865),
    "English Whisper": (50363, 51864),
    "Whisper large-v3": (50365, 51866),
    "1,024 codes": (32000, 33024),
    "1,024 codes after as many tokens": (1024, 2048),
    "1,024 codes after odd tokens": (50257, 51281),
    "many codes, rounded up": (50257, 65536),
}


@pytest.mark.parametrize("name", [*PADDED, *TRAINED])
def test_what_looks_like_padding(name):
    assert looks_like_padding(*(PADDED | TRAINED)[name]) == (name in PADDED)


def test_auto_leaves_what_may_be_codes(caplog):
    assert masked("auto", END + 128, Tokenizer()) == list(range(END, END + 128))
    assert masked("auto", END + 129, Tokenizer()) == []
    assert "masks nothing: 129 of" in caplog.text
    assert masked("tokenizer", END + 129, Tokenizer()) == list(range(END, END + 129))


def test_padding_stays_padding_when_some_of_it_gets_tokens():
    left, log = range(1024, 2048), logging.getLogger()
    assert mask_candidates("auto", 2048, left, (), log) == []
    known = frozenset(range(1000, 2048))
    assert mask_candidates("auto", 2048, left, (), log, known) == list(left)


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_tokenizer_that_spells_unknown_ids_as_nothing(is_listed):
    class ChatGLM(Tokenizer):
        def convert_ids_to_tokens(self, ids):
            return ["" if i == EOS else self.pieces.get(i, "") for i in ids]

        def get_vocab(self):
            ids = range(SIZE if is_listed else END)
            return dict(zip(self.convert_ids_to_tokens(ids), ids, strict=True))

    assert masked("auto", SIZE, ChatGLM()) == list(range(END, SIZE))


def test_an_adapters_ids_stay_in_its_rows_alone(device):
    mask, padding = AdapterMask(8), torch.tensor([5, 6, 7], device=device)

    def left(slot_of_row):
        logits = torch.zeros(len(slot_of_row), 8, device=device)
        batch = SimpleNamespace(
            idx_mapping_np=np.unique(slot_of_row),
            expanded_idx_mapping=torch.tensor(slot_of_row, device=device),
        )
        mask.fill(logits, padding, batch)
        return [[i for i in range(4, 8) if row[i] == 0] for row in logits.tolist()]

    mask.add(3, [5])
    mask.add(6, [4, 6])  # An update has since given id 4 a token for everyone.
    assert left([6, 0, 3, 3]) == [[4, 6], [4], [4, 5], [4, 5]]
    mask.remove(3)
    mask.add(3, None)
    assert left([3, 6]) == [[4], [4, 6]]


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
