"""A trainer reproduces the engine's logprobs with `get_masked_token_ids()`."""

import pytest
import torch

from checkpoints import make_tokenizer, make_weights, reference_model
from engines import PROMPT, V1, engine, generate


def roll_out(llm):
    """Four sequences, and the engine's logprob for each of their tokens."""
    outputs = generate(llm, n=4, max_tokens=4, seed=1, logprobs=0)
    ids = torch.tensor([list(output.token_ids) for output in outputs])
    found = [
        [step[i].logprob if V1 else step[i] for i, step in pairs]
        for pairs in (zip(o.token_ids, o.logprobs, strict=True) for o in outputs)
    ]
    return ids, torch.tensor(found)


def logprobs(model, ids, masked):
    prompts = torch.tensor([PROMPT] * len(ids))
    logits = model(torch.cat([prompts, ids], 1)).logits[:, len(PROMPT) - 1 : -1]
    logits[..., masked] = -torch.inf
    return logits.log_softmax(-1).gather(-1, ids[..., None])[..., 0]


def send(llm, model, tokenizer):
    weights = model.state_dict()
    if V1:
        llm.update_vocab_mask(tokenizer)
        kwargs = {"weights_iterator": iter(weights.items())}
        llm.collective_rpc("reload_weights", kwargs=kwargs)
        llm.reset_prefix_cache()
    else:  # It has no call for weights, so trainers write to the parameters.
        llm.set_tokenizer(tokenizer)
        served = llm.llm_engine.driver_worker.model_runner.model
        served.lm_head.weight_loader(served.lm_head.weight, weights["lm_head.weight"])


@pytest.mark.v0
@pytest.mark.parametrize(("variable", "is_kept"), [("", False), ("tokenizer", True)])
def test_a_row_that_a_trainer_writes_to(padded, monkeypatch, variable, is_kept):
    monkeypatch.setenv("VLLM_VOCAB_LIMIT", variable)
    head = make_weights(1032, loud=range(1000, 1032))["lm_head.weight"][:1003]
    head[1001] *= 1000
    head[1002] = -head[1001]
    with engine(padded) as llm:
        served = llm.llm_engine.driver_worker.model_runner.model.lm_head
        served.weight_loader(served.weight, head)
        (output,) = generate(llm, max_tokens=1)
        assert (output.token_ids[0] not in (1001, 1002)) == is_kept
        masked = set(range(1000, 1032)) - (set() if is_kept else {1001, 1002})
        assert llm.get_masked_token_ids() == sorted(masked)
        if not is_kept:
            with pytest.raises(ValueError, match="1032-1039 may be new tokens"):
                served.weight_loader(served.weight, torch.ones(1040, 128))


def test_transformers_agrees_over_rollouts_and_updates(padded):
    model = reference_model(make_weights(1032, loud=range(1000, 1032)))
    trained = model if V1 else model.lm_head
    optimizer = torch.optim.SGD(trained.requires_grad_().parameters(), lr=0.05)
    with engine(padded) as llm:
        for tokens, next_tokens in ((1000, 1000), (1000, 1016), (1016, 1016)):
            masked = llm.get_masked_token_ids()
            assert masked == list(range(tokens, 1032))
            ids, served = roll_out(llm)
            own = logprobs(model, ids, masked)
            assert (own - served).abs().max() < 1e-4
            assert (logprobs(model, ids, []) - served).abs().max() > 0.01

            optimizer.zero_grad()
            (-own.mean()).backward()
            optimizer.step()
            assert (logprobs(model, ids, masked) - served).abs().max() > 0.001
            send(llm, model, make_tokenizer(next_tokens))
    assert ids.max() >= 1000
