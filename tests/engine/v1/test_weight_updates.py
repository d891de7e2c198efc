"""The checkpoint-rows patch, on a running engine."""

import pytest

from checkpoints import EMBEDDING, HEAD, make_weights, reference_greedy
from engines import PROMPT, engine, greedy
from transfers import TRANSFER, transfer


@pytest.fixture(scope="module")
def llm(padded):
    # Under `auto`, further rows without a tokenizer could be new tokens.
    options = TRANSFER | {"vocab_limit": "tokenizer"}
    with engine(padded, enable_prefix_caching=False, **options) as llm:
        yield llm


def update(llm, how, checkpoint, rows, tokens, seed):
    weights = make_weights(rows, seed=seed)
    # The embedding leads a stream, as it does in a model's state dict.
    assert next(iter(weights)) == EMBEDDING
    if how == "path":
        path = checkpoint(rows, rows, tokens, loud=(), seed=seed)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": path})
    elif how == "transfer":
        transfer(llm, weights)
    elif how == "load_weights":
        llm.apply_model(lambda model: model.load_weights(iter(weights.items())))
    else:
        items = {"list": list, "stream": iter}[how](weights.items())
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": items})
    return weights


WAYS = ["path", "list", "stream", "transfer", "load_weights"]


@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize("rows", [1000, 1100])
def test_other_padding_is_accepted(llm, checkpoint, how, rows):
    weights = update(llm, how, checkpoint, rows, 1000, seed=rows + WAYS.index(how))
    assert greedy(llm, count=4) == reference_greedy(
        weights, PROMPT, 4, range(1000, rows)
    )


@pytest.mark.parametrize("how", WAYS)
def test_missing_tokens_are_refused_and_the_old_weights_stay(llm, checkpoint, how):
    before = greedy(llm, count=4)
    with pytest.raises(ValueError, match=r"\(990, 128\), but .* \(1032, 128\)"):
        update(llm, how, checkpoint, 990, 990, seed=7)
    assert greedy(llm, count=4) == before


def test_a_list_is_checked_before_anything_is_written(llm):
    before = greedy(llm, count=4)
    weights = list(make_weights(1032, head_rows=990, seed=8).items())
    assert weights[-1][0] == HEAD
    with pytest.raises(ValueError, match="lm_head.weight has shape"):
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
    assert greedy(llm, count=4) == before
