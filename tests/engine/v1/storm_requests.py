"""Seeded requests at and around every limit, each with the answers that are right."""

import math
import random

from checkpoints import EOS
from engines import PROMPT, RELEASE
from processors import FAULTS, faulty, spec
from routes import CHAT, COMPLETIONS

# Upstream's own limits.
STOP_IDS, LOGPROB_IDS, PRIORITIES = 128, 256, 2**31
if RELEASE == "0.34.0":
    STOP_IDS, LOGPROB_IDS, PRIORITIES = 1032, 128, 2**63
LARGEST = math.inf if RELEASE in ("0.34.0", "0.35.0") else 2**63 - 1


def around(*limits):
    return [limit + step for limit in limits for step in (-1, 0, 1)]


def ids(count):
    return [3 + n % 990 for n in range(count)]


INTEGERS = around(0, 2**31, 2**63, -(2**63), 2**64)
REALS = [0, -1e-9, 1e-300, 1e-39, 0.5, 1, 1 + 1e-9, 2, 2.001, -2, 1e39, "NaN", "inf"]
BAN = spec("ban_tokens", ids=[5])
VALID_PROCESSORS = [
    [BAN] * 16,
    [spec("regex", pattern="[0-9]")],
    [spec("allow_tokens", ids=[EOS])],
    [spec("no_repeat_ngram", size=2**63)],
]
VALUES = {
    "prompt": [
        *([300] * n for n in (0, 1, *around(256))),
        *([1, i] for i in (-1, 1005, 1031, 1032, 2**63)),
        *("", "\0", "\ud800", "é" * 100, [PROMPT, [300] * 256]),
    ],
    "max_tokens": [*INTEGERS, 200, 257],
    "min_tokens": [*INTEGERS, 3, 4],
    "n": [-1, 0, 2, 9, 16385],
    "seed": INTEGERS,
    "priority": INTEGERS,
    "top_k": [*INTEGERS, -2, *around(1032)],
    "truncate_prompt_tokens": [*INTEGERS, *around(256)],
    "thinking_token_budget": INTEGERS,
    "stream_interval": INTEGERS,
    "logprobs": [*around(0, 20), 2**63],
    "prompt_logprobs": [*around(0, 20), 2**63],
    "logprob_token_ids": [[], [1005], [1032], *map(ids, around(LOGPROB_IDS))],
    **dict.fromkeys(["temperature", "top_p", "min_p", "repetition_penalty"], REALS),
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "length_penalty"], REALS),
    "allowed_token_ids": [[], [EOS], [77], [1005], [1032], *map(ids, around(1024))],
    "stop_token_ids": [[77], [-1], [1032], *map(ids, around(128))],
    "logit_bias": [
        *({str(i): -1 for i in range(n)} for n in around(1024)),
        *({key: 100} for key in ("77", "1005", "1032", "-1", "x", str(2**64))),
        *({"77": value} for value in (-1e39, "NaN")),
    ],
    "stop": [
        [""],
        ["a"],
        "a" * 5000,
        *([f"s{i}" for i in range(n)] for n in around(4)),
    ],
    "bad_words": [
        [""],
        [" "],
        ["é" * 1100],
        *([f"{i}" for i in range(n)] for n in (64, *around(128))),
    ],
    "structured_outputs": [
        {},
        {"choice": ["12"]},
        {"choice": []},
        {"regex": "("},
        {"regex": ""},
        {"json": {"type": "nothing"}},
        {"grammar": "?"},
    ],
    "logits_processors": [
        *VALID_PROCESSORS,
        [BAN] * 17,
        [spec("regex", pattern="(")],
        [spec("nope")],
        # A first token of EOS would end the request before its fault.
        *([spec("ban_tokens", ids=[EOS]), faulty(how, at=1)] for how in FAULTS),
    ],
    "repetition_detection": [
        {"max_pattern_size": size, "min_count": 2} for size in (-1, 1, 2**63, 2**64)
    ],
    "vllm_xargs": [{"a": 2**64}, {"a": "\ud800"}, {"a": [1]}],
    "cache_salt": ["", "salt", "\ud800"],
    "guided_regex": ["a"],
    **dict.fromkeys(["echo", "ignore_eos", "use_beam_search"], [True]),
    **dict.fromkeys(["return_token_ids", "include_stop_str_in_output"], [True]),
    "skip_special_tokens": [False],
}


def between(low, high):
    return lambda value: value not in ("NaN", "inf") and low <= value <= high


def sized(most):
    """For ids or words: there are some but not too many, and all ids exist."""
    return lambda values: 0 < len(values) <= most and 1032 not in values


def prompt_is_valid(prompt):
    if isinstance(prompt, str):
        return prompt in ("\0", "é" * 100)
    return 0 < len(prompt) < 256 and prompt[-1] in (300, 1005, 1031)


# Which of each field's VALUES are within its documented limits.
IS_VALID = {
    "prompt": prompt_is_valid,
    "max_tokens": between(1, 256),
    "min_tokens": between(0, 3),
    "n": between(1, 16384),
    "seed": between(-(2**63), 2**63 - 1),
    "priority": between(-PRIORITIES, PRIORITIES - 1),
    "top_k": between(-1, LARGEST),
    "truncate_prompt_tokens": lambda n: n == -1 or 1 <= n <= 256,
    "thinking_token_budget": lambda n: n == -1,  # The server has no reasoning parser.
    "stream_interval": between(1, min(LARGEST, 2**64 - 1)),
    "logprobs": between(0, 20),
    "prompt_logprobs": between(0, 20),
    "logprob_token_ids": lambda values: not values or sized(LOGPROB_IDS)(values),
    "temperature": between(0, 2),
    "top_p": between(1e-300, 1),
    "min_p": between(0, 1),
    "repetition_penalty": between(1e-30, 1e30),
    "presence_penalty": between(-2, 2),
    "frequency_penalty": between(-2, 2),
    "length_penalty": lambda _: True,
    "allowed_token_ids": lambda values: sized(1024)(values) and values != [1005],
    "stop_token_ids": lambda values: sized(STOP_IDS)(values) and values != [-1],
    "logit_bias": lambda bias: len(bias) in (1023, 1024) or list(bias) == ["77"],
    "stop": lambda stop: stop != [""] and (isinstance(stop, str) or len(stop) <= 4),
    "bad_words": lambda words: len(words) in (64, 127, 128),
    "structured_outputs": lambda value: value in ({"choice": ["12"]}, {"regex": ""}),
    "logits_processors": lambda specs: specs in VALID_PROCESSORS,
    "repetition_detection": lambda value: 1 <= value["max_pattern_size"] < 2**64,
    "vllm_xargs": lambda value: value == {"a": [1]},
    "cache_salt": lambda salt: salt == "salt",
}
VALID = {
    name: list(filter(IS_VALID.get(name, lambda _: True), values))
    for name, values in VALUES.items()
}
# A valid value of the one field can rule out valid values of the others.
CLASHES = {
    "allowed_token_ids": {"logits_processors", "min_tokens", "structured_outputs"},
    "logits_processors": {"min_tokens", "structured_outputs"},
    "min_tokens": {"max_tokens", "prompt", "stop_token_ids", "structured_outputs"},
    "n": {"seed", "temperature"},
    "stream": {"prompt_logprobs", "use_beam_search"},
    "use_beam_search": {
        "allowed_token_ids",
        "length_penalty",
        "logits_processors",
        "logprob_token_ids",
        "structured_outputs",
    },
}
# The server reads guided_regex as a spec.
CLASHES["guided_regex"] = CLASHES["logits_processors"]
for name in ("allowed_token_ids", "use_beam_search"):
    CLASHES[name].add("guided_regex")
# Served in full these would take minutes, so the client hangs up on them.
LONG = ("max_tokens", "min_tokens")


def right_statuses(fields, stream):
    """What the server may answer: refusing a valid request is as wrong as a 500."""
    if not all(value in VALID[name] for name, value in fields.items()):
        # Another field can make a wrong one moot, as temperature 0 does top_k.
        return {400} if len(fields) == 1 else {200, 400}
    names = {*fields, "stream"} if stream else set(fields)
    clash = any(CLASHES.get(name, set()) & names for name in names)
    return {200, 400} if clash else {200}


def draw(count):
    """Each value alone for up to half of the requests, then combinations.

    Yields the route, the body, the client's patience if it hangs up, and the right
    statuses.
    """
    rng = random.Random(0)
    alone = [{name: value} for name, values in VALUES.items() for value in values]
    rng.shuffle(alone)
    for number in range(count):
        if number < min(len(alone), count // 2):
            fields = alone[number]
        else:
            pool = VALID if number % 2 else VALUES
            names = rng.sample([name for name in pool if pool[name]], rng.randint(2, 4))
            fields = {name: rng.choice(pool[name]) for name in names}
        body = {"model": "tiny", "prompt": PROMPT, "max_tokens": 3} | fields
        if "logprob_token_ids" in fields:
            body.setdefault("logprobs", 1)  # It is required with them.
        long = any(body.get(name, 0) > 4 for name in LONG)
        hang_up = long or (len(fields) > 1 and rng.random() < 0.15)
        chat = "prompt" not in fields and "logprobs" not in body and rng.random() < 0.3
        if chat:
            body["messages"] = [{"role": "user", "content": "bada"}]
            del body["prompt"]
        body["stream"] = rng.random() < 0.4
        patience = hang_up and rng.uniform(0.01, 0.3)
        route = CHAT if chat else COMPLETIONS
        yield route, body, patience, right_statuses(fields, body["stream"])
