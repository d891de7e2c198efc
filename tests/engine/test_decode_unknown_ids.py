import pytest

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
