import pickle
import shutil
from pathlib import Path

import mistral_common
import pytest
from transformers import SentencePieceBackend

from checkpoints import make_tokenizer
from engines import PROMPT, engine, generate
from vllm import SamplingParams
from vllm.tokenizers.detokenizer_utils import (
    convert_ids_list_to_tokens,
    detokenize_incrementally,
)
from vllm.tokenizers.hf import get_cached_tokenizer
from vllm.tokenizers.mistral import MistralTokenizer

MISTRAL_DATA = Path(mistral_common.__file__).with_name("data")


def test_logprobs_of_ids_without_a_token_have_empty_text(padded):
    with engine(padded, max_logprobs=-1) as llm:
        params = SamplingParams(max_tokens=2, logprobs=-1, prompt_logprobs=20, seed=0)
        (result,) = llm.generate([[*PROMPT, 1010, 300]], params, use_tqdm=False)
    assert result.prompt_logprobs[len(PROMPT)][1010].decoded_token == ""
    first = result.outputs[0].logprobs[0]
    assert {first[i].decoded_token for i in range(1000, 1032)} == {""}
    assert first[999].decoded_token


@pytest.mark.once
def test_a_sampled_id_without_a_token_adds_no_text(padded):
    with engine(padded, vocab_limit="off") as llm:
        outputs = generate(llm, n=4, seed=1, logprobs=5)
        tokenizer = llm.get_tokenizer()
    assert any(i >= 1000 for output in outputs for i in output.token_ids)
    for output in outputs:
        known = [i for i in output.token_ids if i < 1000]
        if "\ufffd" not in (text := tokenizer.decode(known, skip_special_tokens=True)):
            assert output.text.strip() == text.strip()
        for i, logprobs in zip(output.token_ids, output.logprobs, strict=True):
            assert i < 1000 or logprobs[i].decoded_token == ""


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


@pytest.mark.once
def test_every_kind_of_tokenizer_skips_such_an_id(tokenizer):
    unknown = tokenizer.max_token_id + 5
    first, *rest = ids = tokenizer.encode("bada kelo mu", add_special_tokens=False)
    mixed = [first, unknown, *rest]
    assert tokenizer.decode(mixed) == tokenizer.decode(ids) != ""
    assert tokenizer.decode(unknown) == ""
    assert convert_ids_list_to_tokens(tokenizer, mixed)[1] == ""
    expected = incremental_text(tokenizer, ids, ids)
    assert incremental_text(tokenizer, [*ids, unknown], mixed) == expected != ""


@pytest.mark.once
def test_tokens_above_a_hole_keep_their_text():
    tokenizer = get_cached_tokenizer(make_tokenizer(1020, range(990, 1010)))
    assert len(tokenizer) == 1000
    text = incremental_text(tokenizer, [300], [995, 1015])
    assert text.strip() == tokenizer.decode([1015]).strip() != ""
