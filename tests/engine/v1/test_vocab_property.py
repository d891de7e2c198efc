"""Whatever the rows, the tokenizer, the adapter and the reload: ids can be sampled if
and only if they have a token."""

import math
import random

import pytest

from adapters import LORA, save_adapter
from checkpoints import make_tokenizer
from engines import PROMPT, engine
from vllm import SamplingParams


def draw_tokenizer(rng, rows):
    """Its end and its holes, which leave at most 128 rows without a token."""
    end = rng.choice([rows, rows - 1, rng.randint(rows - 100, rows)])
    return end, sorted(rng.sample(range(700, end - 1), rng.choice([0, 0, 1, 20])))


def ids_of(end, holes):
    return set(range(end)) - set(holes)


def check(llm, rows, expected):
    """`expected` has each adapter's ids with a token. One batch serves them all."""
    params = SamplingParams(max_tokens=3, logprobs=rows, seed=0, ignore_eos=True)
    results = llm.generate([PROMPT] * len(expected), params, lora_request=[*expected])
    for (adapter, tokens), result in zip(expected.items(), results, strict=True):
        (output,) = result.outputs
        assert set(output.token_ids) <= tokens
        for step in output.logprobs:
            assert {i for i in step if step[i].logprob > -math.inf} == tokens
        assert llm.get_masked_token_ids(adapter) == sorted(set(range(rows)) - tokens)


@pytest.mark.parametrize("seed", range(5))
def test_exactly_the_ids_with_a_token_can_be_sampled(checkpoint, tmp_path, seed):
    rng = random.Random(seed)
    rows = rng.choice([1001, 1024, 1088, rng.randint(900, 1100)])
    end, holes = draw_tokenizer(rng, rows)
    first_end = end
    config = rng.choice([rows, end, rows + 40])
    model = checkpoint(config, rows, end, holes=holes)
    trained_on = checkpoint(rows, rows, end, holes=holes)

    own = {None: set(), save_adapter(tmp_path / "plain", trained_on): set()}
    for name in "ab":
        drawn = draw_tokenizer(rng, rows)
        adapter = save_adapter(tmp_path / name, trained_on, make_tokenizer(*drawn))
        own[adapter] = ids_of(*drawn)

    with engine(model, max_logprobs=-1, enable_prefix_caching=False, **LORA) as llm:
        for how in (None, *rng.sample(["folder", "call"], 2)):
            if how:
                end, holes = draw_tokenizer(rng, rows)
            if how == "folder":
                other_rows = rng.choice([rows, max(end, first_end)])
                path = checkpoint(other_rows, other_rows, end, holes=holes, seed=1)
                llm.collective_rpc("reload_weights", kwargs={"weights_path": path})
            elif how == "call":
                llm.update_vocab_mask(make_tokenizer(end, holes))
            base = ids_of(end, holes)
            check(llm, rows, {adapter: base | ids for adapter, ids in own.items()})
