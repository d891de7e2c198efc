"""Tokenizers that are not plain fast ones."""

import pickle
import shutil
from pathlib import Path

import mistral_common
import pytest
import torch
from transformers import SentencePieceBackend

from checkpoints import make_tokenizer
from engines import engine_config
from vllm.logits_specs import LogitsSpec, Registry, Vocabulary
from vllm.tokenizers.detokenizer_utils import (
    convert_ids_list_to_tokens,
    detokenize_incrementally,
)
from vllm.tokenizers.hf import get_cached_tokenizer
from vllm.tokenizers.mistral import MistralTokenizer

pytestmark = pytest.mark.once

MISTRAL_DATA = Path(mistral_common.__file__).with_name("data")


@pytest.fixture(params=["fast", "sentencepiece", "mistral-spm", "mistral-tekken"])
def tokenizer(request, tmp_path):
    if request.param == "fast":
        return get_cached_tokenizer(make_tokenizer(1000))
    if request.param == "sentencepiece":
        slow = SentencePieceBackend(vocab_file=str(MISTRAL_DATA / "tokenizer.model.v1"))
        return pickle.loads(pickle.dumps(get_cached_tokenizer(slow)))
    if request.param == "mistral-spm":
        shutil.copy(MISTRAL_DATA / "tokenizer.model.v1", tmp_path)
    else:
        shutil.copy(MISTRAL_DATA / "tekken_240911.json", tmp_path / "tekken.json")
    return MistralTokenizer.from_pretrained(str(tmp_path))


def incremental_text(tokenizer, prompt, ids):
    tokens, text, offsets = None, "", (0, 0)
    for count in range(1, len(ids) + 1):
        new, more, *offsets = detokenize_incrementally(
            tokenizer, prompt + ids[:count], tokens, *offsets
        )
        tokens, text = (tokens or []) + new, text + more
    return text


def test_every_kind_of_tokenizer_skips_such_an_id(tokenizer):
    unknown = tokenizer.max_token_id + 5
    first, *rest = ids = tokenizer.encode("bada kelo mu", add_special_tokens=False)
    mixed = [first, unknown, *rest]
    assert tokenizer.decode(mixed) == tokenizer.decode(ids) != ""
    assert tokenizer.decode(unknown) == ""
    pieces = tokenizer.convert_ids_to_tokens(mixed, skip_special_tokens=True)
    assert pieces.pop(1) is None and pieces == tokenizer.convert_ids_to_tokens(ids)
    assert convert_ids_list_to_tokens(tokenizer, mixed)[1] == ""
    expected = incremental_text(tokenizer, ids, ids)
    assert incremental_text(tokenizer, [*ids, unknown], mixed) == expected != ""


def test_decode_keeps_the_names_of_its_arguments():
    class OwnNames(SentencePieceBackend):
        def decode(self, ids, skip_special_tokens=False):
            return super().decode(ids, skip_special_tokens)

    for kind, name in ((SentencePieceBackend, "token_ids"), (OwnNames, "ids")):
        slow = kind(vocab_file=str(MISTRAL_DATA / "tokenizer.model.v1"))
        text = get_cached_tokenizer(slow).decode(**{name: [500, len(slow) + 5, 600]})
        assert text == slow.decode([500, 600]) != ""


def test_tokens_above_a_hole_keep_their_text():
    tokenizer = get_cached_tokenizer(make_tokenizer(1020, range(990, 1010)))
    assert len(tokenizer) == 1000
    text = incremental_text(tokenizer, [300], [995, 1015])
    assert text.strip() == tokenizer.decode([1015]).strip() != ""


def test_a_tokenizer_that_cannot_list_its_ids():
    class Minimal:
        is_fast, inner = False, make_tokenizer(1000)

        def __len__(self):
            return 1000

        def convert_ids_to_tokens(self, *args, **kwargs):
            return self.inner.convert_ids_to_tokens(*args, **kwargs)

        def convert_tokens_to_string(self, tokens):
            return "".join(tokens)

        def get_added_vocab(self):
            return {}

    text = incremental_text(Minimal(), [300], [400, 1005])
    assert text == Minimal.inner.convert_ids_to_tokens(400)


def test_ids_that_get_vocab_omits_stay(checkpoint, tmp_path):
    shutil.copy(MISTRAL_DATA / "tekken_240911.json", tmp_path / "tekken.json")
    config = engine_config(
        checkpoint(131080, 1000, 1000),
        load_format="dummy",
        tokenizer=str(tmp_path),
        tokenizer_mode="mistral",
    )
    assert config.model_config.masked_token_ids == list(range(131072, 131080))


@pytest.mark.parametrize("kind", ["sentencepiece", "mistral-spm", "mistral-tekken"])
def test_constraints_on_tokenizers_without_a_json_form(kind, tmp_path):
    if kind == "sentencepiece":
        tokenizer = SentencePieceBackend(
            vocab_file=str(MISTRAL_DATA / "tokenizer.model.v1"),
            eos_token="</s>",
            unk_token="<unk>",
        )
    else:
        name = "tokenizer.model.v1" if kind == "mistral-spm" else "tekken_240911.json"
        shutil.copy(MISTRAL_DATA / name, tmp_path / name.replace("_240911", ""))
        tokenizer = MistralTokenizer.from_pretrained(str(tmp_path))
    size, text = len(tokenizer), "a café 𓀀"
    registry = Registry(Vocabulary(size, lambda: tokenizer))
    processor, ids = registry.build(LogitsSpec("choice", {"choices": [text]})), []
    torch.manual_seed(0)
    while tokenizer.eos_token_id not in ids:
        ids.append(int(processor(ids, torch.rand(size)).argmax()))
    if kind == "sentencepiece":
        assert tokenizer.sp_model.decode(ids) == text
    else:
        assert tokenizer.decode(ids, skip_special_tokens=True) == text
