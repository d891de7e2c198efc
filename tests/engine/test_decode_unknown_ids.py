import pytest
import torch

from engines import PROMPT, V1, answer, engine, generate
from vllm import SamplingParams


@pytest.mark.v1
def test_logprobs_of_ids_without_a_token_have_empty_text(padded):
    with engine(padded, max_logprobs=-1) as llm:
        params = SamplingParams(max_tokens=2, logprobs=-1, prompt_logprobs=20, seed=0)
        (result,) = llm.generate([[*PROMPT, 1010, 300]], params, use_tqdm=False)
    assert result.prompt_logprobs[len(PROMPT)][1010].decoded_token == ""
    first = result.outputs[0].logprobs[0]
    assert {first[i].decoded_token for i in range(1000, 1032)} == {""}
    assert first[999].decoded_token


@pytest.mark.once
def test_a_sampled_id_without_a_token_adds_no_text(checkpoint):
    """Half of the allowed ids have a token, and the model favours neither half.

    None is a byte token: part of a character has no text to compare.
    """
    allowed = list(range(968, 1032))
    if V1:
        no_bytes = {"allowed_token_ids": allowed}
    else:
        barred = torch.full([1032], -torch.inf).index_fill_(0, torch.tensor(allowed), 0)
        no_bytes = {"logits_processors": [lambda _, logits: logits + barred]}
    with engine(checkpoint(1032, 1032, 1000, loud=()), vocab_limit="off") as llm:
        outputs = generate(llm, n=4, seed=1, logprobs=5, max_tokens=16, **no_bytes)
        tokenizer = llm.get_tokenizer()
    for output in outputs:
        known = [i for i in output.token_ids if i < 1000]
        assert 0 < len(known) < len(output.token_ids)
        assert output.text.strip() == tokenizer.decode(known).strip()
        for i, logprobs in zip(output.token_ids, output.logprobs, strict=True):
            assert i < 1000 or not V1 or logprobs[i].decoded_token == ""


@pytest.mark.once
def test_such_an_id_in_the_prompt(padded):
    with engine(padded) as llm:
        (output,) = generate(llm, [*PROMPT, 1010], max_tokens=2)
    assert output.finish_reason == "length"


@pytest.mark.once
def test_such_an_id_as_a_stop_id(padded):
    params = SamplingParams(temperature=0, stop_token_ids=list(range(1000, 1032)))
    with engine(padded, vocab_limit="off") as llm:
        (result,) = answer(llm, [[*PROMPT, 1010]], [params])
    (output,) = result.outputs
    assert output.finish_reason == "stop" and output.token_ids[-1] >= 1000


@pytest.mark.v1
@pytest.mark.once
def test_a_sentencepiece_tokenizer_gives_no_text_for_such_an_id(tmp_path):
    import sentencepiece
    from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

    from vllm.tokenizers.detokenizer_utils import convert_ids_list_to_tokens
    from vllm.tokenizers.hf import get_cached_tokenizer

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["one two"]),
        model_prefix=tmp_path / "five",
        model_type="word",
        vocab_size=5,
    )
    slow = SentencePieceBackend(vocab_file=str(tmp_path / "five.model"))
    known, unknown = convert_ids_list_to_tokens(get_cached_tokenizer(slow), [3, 100])
    assert known.strip() in ("one", "two") and unknown == ""
