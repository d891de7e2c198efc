# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`vocab_limit` masks a tokenizer's holes, and takes `tokenizer` or a number."""

import pytest
from tokenizers import Tokenizer, models
from transformers import TokenizersBackend

from vllm.engine.arg_utils import EngineArgs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 49152


def masked(rows: int, **options) -> list[int]:
    """The masked ids of a model that has that many rows."""
    overrides = {"vocab_size": rows}
    args = EngineArgs(MODEL, hf_overrides=overrides, load_format="dummy", **options)
    return args.create_engine_config().model_config.masked_token_ids or []


def test_a_hole(tmp_path):
    vocab = {f"word{i}": i for i in range(1000) if i != 500}
    tokenizer = Tokenizer(models.WordLevel(vocab, unk_token="word0"))
    TokenizersBackend(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    assert masked(1002, tokenizer=str(tmp_path)) == [500, 1000, 1001]


def test_rows_that_do_not_look_like_padding():
    rows = TOKENS + 1501
    assert masked(rows) == []
    assert masked(rows, vocab_limit="tokenizer") == list(range(TOKENS, rows))


def test_a_number(monkeypatch):
    assert masked(TOKENS, vocab_limit=TOKENS - 1) == [TOKENS - 1]
    monkeypatch.setenv("VLLM_VOCAB_LIMIT", str(TOKENS - 2))
    assert masked(TOKENS) == [TOKENS - 2, TOKENS - 1]


@pytest.mark.parametrize("value", ["none", "1.5", 0])
def test_invalid_value(value):
    with pytest.raises(ValueError, match="vocab_limit must be"):
        EngineArgs(MODEL, vocab_limit=value).create_model_config()
