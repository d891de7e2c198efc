"""Drawn requests, each served with jumps and without, on one engine."""

import json
import os
import random
import re

import jsonschema
import pytest

from checkpoints import make_tokenizer
from engines import BIAS_WITH_DRAFTS, metric, run_together
from processors import spec

TOKENIZER = make_tokenizer(1000)
NO_JUMPS = {"logit_bias": {0: 0.0}}
"""It changes no score, but a request with a bias never jumps."""
ALL_ALLOWED = {"allowed_token_ids": list(range(1000))}
"""The same, for an engine that takes no bias."""
PROCESSED = {"logprobs_mode": "processed_logprobs"}


def jumped(llm):
    return metric(llm, "jump_forward_tokens")


def capitals(rng, least=3, most=9):
    """The tokenizer has only one way to write them."""
    return "".join(rng.choices("ABCDEFGH", k=rng.randint(least, most)))


def draw_constraint(rng, is_schema):
    """A spec, and a check of a whole text. A regex has only one tokenization."""
    if not is_schema:
        parts = [f"[A-H]{{1,2}}Q{capitals(rng)}" for _ in range(2)]
        pattern = "".join([capitals(rng, 0, 2), *parts, rng.choice(["", "[A-Z]{2}"])])
        return spec("regex", pattern=pattern), re.compile(pattern).fullmatch
    kinds = [{"type": "boolean"}, {"enum": ["kelo", "kemi", "é"]}, {"enum": [1, 22]}]
    keys = rng.sample(["bada mi", "lokeru", "süpo_ta"], 2)
    fields = {key: rng.choice(kinds) for key in keys}
    schema = {"type": "object", "properties": fields, "required": keys}
    validator = jsonschema.Draft202012Validator(schema)
    constraint = spec("json_schema", schema=schema, declared_keys_only=True)
    return constraint, lambda text: validator.is_valid(json.loads(text))


def draw_options(rng, is_greedy):
    options = {"max_tokens": 48}
    if not is_greedy and rng.random() < 0.5:
        options |= {"temperature": 1.0, "seed": rng.randrange(99), "n": 2}
    if rng.random() < 0.5:
        options |= {"frequency_penalty": 1.5, "repetition_penalty": 1.3}
    letter = rng.choice("ABCDEFGH")
    ends = [
        {"max_tokens": rng.randint(5, 16)},
        {
            "stop": [f"Q{letter}", letter * 2],
            "include_stop_str_in_output": letter < "D",
        },
        {"stop_token_ids": [TOKENIZER.convert_tokens_to_ids(f"<0x{ord(letter):X}>")]},
    ]
    return options | rng.choice([{}, {}, {}, *ends])


def check_drawn_requests(llm, seed, count=6, prompt_sizes=(2, 20)):
    """Outputs are valid, and differ from those without jumps only by tokenization."""
    rng, requests, checks = random.Random(seed), [], []
    # Drafts change which random number a token gets.
    is_greedy = llm.llm_engine.vllm_config.speculative_config is not None
    no_jumps = NO_JUMPS if BIAS_WITH_DRAFTS or not is_greedy else ALL_ALLOWED
    is_processed = llm.llm_engine.model_config.logprobs_mode == "processed_logprobs"
    for number in range(count):
        constraint, is_valid = draw_constraint(rng, is_schema=number % 3 == 2)
        prompt = list(range(300, 300 + rng.randint(*prompt_sizes)))
        options = draw_options(rng, is_greedy) | {"logits_processors": [constraint]}
        if is_processed:
            options["logprobs"] = [2, 1, 3, None][number % 4]
        requests += [(prompt, options), (prompt, options | no_jumps)]
        checks.append((options, is_valid))
    before = jumped(llm)
    results = run_together(llm, *requests)
    # A stop string may cut a jump short after it was counted.
    listed = sum(len(each.jumped_positions) for outputs in results for each in outputs)
    assert 0 < listed <= jumped(llm) - before
    pairs = zip(checks, results[::2], results[1::2], strict=True)
    for (options, is_valid), with_jumps, without in pairs:
        for output, plain in zip(with_jumps, without, strict=True):
            assert output.finish_reason in ("stop", "length"), output
            if output.finish_reason == "stop" and output.stop_reason is None:
                assert is_valid(output.text), output
            assert not plain.jumped_positions
            if options.get("logprobs") is not None:
                forced = [own_logprobs(output)[i] for i in output.jumped_positions]
                assert not any(forced)
            if options["logits_processors"][0]["name"] == "regex":
                assert _outcome(output) == _outcome(plain), options
                assert_same_logprobs(output, plain)
            else:
                _assert_same_but_for_tokenization(output, plain)


def own_logprobs(output):
    steps = zip(output.token_ids, output.logprobs, strict=True)
    return [step[token_id].logprob for token_id, step in steps]


def assert_same_logprobs(output, plain):
    """For a text with one tokenization, where a sampled token may have no rival too."""
    if plain.logprobs is None:
        assert output.logprobs is None
        return
    total = pytest.approx(plain.cumulative_logprob, abs=1e-3)
    assert output.cumulative_logprob == total
    assert own_logprobs(output) == pytest.approx(own_logprobs(plain), abs=1e-3)
    for ours, theirs in zip(output.logprobs, plain.logprobs, strict=True):
        assert _by_rank(ours) == pytest.approx(_by_rank(theirs), abs=1e-3)


def _by_rank(step):
    return {each.rank: each.logprob for each in step.values()}


def _outcome(output):
    return output.text, list(output.token_ids), output.finish_reason, output.stop_reason


def _assert_same_but_for_tokenization(output, plain):
    """At the first token that differs, both are still writing the same text."""
    ours, theirs = list(output.token_ids), list(plain.token_ids)
    same = len(os.path.commonprefix([ours, theirs]))
    if ours == theirs:
        assert _outcome(output) == _outcome(plain)
    else:
        assert _first_byte(ours[same]) == _first_byte(theirs[same]), (output, plain)


def _first_byte(token_id):
    piece = TOKENIZER.convert_ids_to_tokens(token_id).replace("▁", " ")
    return int(piece[1:-1], 16) if piece.startswith("<0x") else piece.encode()[0]
