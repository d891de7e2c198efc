"""Seeded requests at and around every limit, beside steady valid traffic."""

import json
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from checkpoints import EOS
from engines import PROMPT, wait_until
from processors import FAULTS, faulty, spec
from scenarios import expected


def around(*limits):
    return [limit + step for limit in limits for step in (-1, 0, 1)]


def ids(count):
    return [3 + n % 990 for n in range(count)]


INTEGERS = around(0, 2**31, 2**63, -(2**63), 2**64)
REALS = [0, -1e-9, 1e-300, 1e-39, 0.5, 1, 1 + 1e-9, 2, 2.001, -2, 1e39, "NaN", "inf"]
BAN = spec("ban_tokens", ids=[5])
VALUES = {
    "prompt": [
        *([300] * n for n in (0, 1, *around(256))),
        *([1, i] for i in (-1, 1005, 1031, 1032, 2**63)),
        *("", "\0", "\ud800", "é" * 100, [PROMPT, [300] * 256]),
    ],
    "max_tokens": INTEGERS,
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
    "logprob_token_ids": [[], [1005], [1032], *map(ids, around(128))],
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
        [BAN] * 16,
        [BAN] * 17,
        [spec("regex", pattern="[0-9]")],
        [spec("regex", pattern="(")],
        [spec("allow_tokens", ids=[EOS])],
        [spec("no_repeat_ngram", size=2**63)],
        [spec("nope")],
        *([faulty(how, at=1)] for how in FAULTS),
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
# Served in full these would take minutes, so the client hangs up on them.
LONG = ("max_tokens", "min_tokens")


def draw(count):
    """Each value alone for up to half of the requests, then combinations."""
    rng = random.Random(0)
    alone = [{name: value} for name, values in VALUES.items() for value in values]
    rng.shuffle(alone)
    for number in range(count):
        if number < min(len(alone), count // 2):
            fields = alone[number]
        else:
            names = rng.sample(sorted(VALUES), rng.randint(2, 4))
            fields = {name: rng.choice(VALUES[name]) for name in names}
        body = {"model": "tiny", "prompt": PROMPT, "max_tokens": 3} | fields
        long = any(body.get(name, 0) > 4 for name in LONG)
        hang_up = long or rng.random() < 0.15
        chat = (
            "prompt" not in fields and "logprobs" not in fields and rng.random() < 0.3
        )
        if chat:
            body["messages"] = [{"role": "user", "content": "bada"}]
            del body["prompt"]
        yield body | {"stream": rng.random() < 0.4}, hang_up and rng.uniform(0.01, 0.3)


def send(server, body, patience):
    """The status, also of an error inside a stream, and the text."""
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    options = {
        "content": json.dumps(body),
        "headers": {"Content-Type": "application/json"},
    }
    try:
        with server.http.stream(
            "POST", route, timeout=patience or 120, **options
        ) as answer:
            if patience and body["stream"] and answer.is_success:
                next(answer.iter_bytes())
                return "disconnected", ""
            text = answer.read().decode()
    except httpx.TimeoutException:
        return ("disconnected" if patience else "hung"), ""
    except httpx.TransportError as error:
        return "broken", repr(error)
    for line in text.splitlines():
        if line.startswith('data: {"error"'):
            return json.loads(line[6:])["error"]["code"], line
    return answer.status_code, text


def unfinished(server):
    names = ("vllm:num_requests_running{", "vllm:num_requests_waiting{")
    lines = server.http.get("/metrics").text.splitlines()
    counts = [float(line.split()[-1]) for line in lines if line.startswith(names)]
    assert len(counts) == 2
    return sum(counts)


def test_no_request_harms_another(server, runner, pytestconfig):
    count = pytestconfig.getoption("storm_requests") or {"cpu": 500, "gpu": 120}[runner]
    over, right, bystanders = threading.Event(), expected(count=4), []

    def steady():
        while not over.wait(0.05):
            answer = server.complete(temperature=0, return_token_ids=True)
            ids = answer.is_success and answer.json()["choices"][0]["token_ids"]
            bystanders.append(ids == right)

    requests, results, megabytes = list(draw(count)), [], []
    with ThreadPoolExecutor(5) as pool:
        traffic = pool.submit(steady)
        try:
            for quarter in range(4):
                part = requests[quarter * count // 4 : (quarter + 1) * count // 4]
                results += pool.map(lambda request: send(server, *request), part)
                megabytes.append(
                    sum(p.memory_info().rss for p in server.family()) / 1e6
                )
        finally:
            over.set()
        traffic.result()

    outcomes = Counter(str(status) for status, _ in results)
    if path := pytestconfig.getoption("storm_report"):
        report = {
            "outcomes": outcomes,
            "bystanders": len(bystanders),
            "memory": megabytes,
        }
        Path(path).write_text(json.dumps(report))
    wrong = [
        f"{status} {text:.200} for {json.dumps(body):.400}"
        for (body, _), (status, text) in zip(requests, results, strict=True)
        if status not in (200, 400, "disconnected")
    ]
    assert not wrong, "\n".join(wrong)
    assert set(outcomes) == {"200", "400", "disconnected"}
    assert bystanders and all(bystanders)
    wait_until(lambda: unfinished(server) == 0)
