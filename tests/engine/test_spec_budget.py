"""What specs may cost, on a server where another client is streaming."""

import os
import resource
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from bystander import streaming_bystander
from costly import AMBIGUOUS, endless_for_llguidance, slow_for_llguidance, words
from engines import PROMPT, V1, serve, wait_until
from processors import FAULTY, faulty, spec

SPECS = {"source": "logits_processors"}


@pytest.fixture(scope="module")
def large_server(checkpoint, tmp_path_factory):
    """With 41,000 ids and an API key."""
    log = tmp_path_factory.mktemp("server") / "log"
    with serve(checkpoint(41000, 41000, 1000, loud=()), log, "--api-key=-") as server:
        server.http.headers["Authorization"] = "Bearer -"
        yield server


def wide(sequences):
    """0.3.3 takes no `n` above `max_num_seqs`."""
    n = sequences if V1 else 4
    return {"n": n, "prompt": [PROMPT] * (sequences // n), "temperature": 1}


def refusal(answer):
    return answer.status_code, answer.json().get("error", answer.json())["message"]


def test_a_large_choice_is_tried_once_for_all_sequences(server, runner):
    choices, count = words(30000), {"cpu": 256, "gpu": 16}[runner]
    processors = [spec("choice", choices=choices)]
    queries = server.metric("constraint_cache_queries_total", **SPECS)
    with streaming_bystander(server):
        answer = server.complete(
            logits_processors=processors, max_tokens=12, **wide(count)
        )
    texts = [choice["text"] for choice in answer.json()["choices"]]
    assert len(texts) == count and len(set(texts)) > 1 and set(texts) <= set(choices)
    assert server.metric("constraint_cache_queries_total", **SPECS) == queries + 1


@pytest.mark.once
@pytest.mark.parametrize(
    "shape", [wide(1024), {"prompt": [PROMPT] * 256}], ids=["n", "prompts"]
)
def test_a_long_token_list_is_checked_once(large_server, shape):
    ids = [500, *range(1001, 41000)]
    body = {"logits_processors": [spec("allow_tokens", ids=ids)], "max_tokens": 1}
    name = {"name": "allow_tokens"}
    before = large_server.metric("logits_processor_requests_total", **name)
    word = large_server.complete(logit_bias={"500": 100}, max_tokens=1).json()
    with streaming_bystander(large_server):
        choices = large_server.complete(**body | shape).json()["choices"]
    assert len(choices) == len(shape["prompt"]) * shape.get("n", 1)
    assert {choice["text"] for choice in choices} <= {"", word["choices"][0]["text"]}
    assert large_server.metric("logits_processor_requests_total", **name) == before + 1


@pytest.mark.parametrize(("specs", "sequences"), [(16, 1), (1, 32)])
def test_ambiguous_grammars_share_one_budget(server, specs, sequences):
    """Without EOS, it grows more ambiguous until the budget for a step is spent."""
    processors = [spec("grammar", grammar=AMBIGUOUS)] * specs
    body = {"logits_processors": processors, "max_tokens": 250, "ignore_eos": True}
    body |= {"logit_bias": {"2": -100}} | (wide(sequences) if sequences > 1 else {})
    with streaming_bystander(server):
        status, message = refusal(server.complete(**body))
    assert status == 400
    assert "masks took over 0.5 s" in message and "VLLM_MAX_MASK_SECONDS" in message


@pytest.mark.once
def test_a_busy_host_refuses_no_valid_spec(server):
    def send(seed):
        choices = words(10000, seed)
        answer = server.complete(
            logits_processors=[spec("choice", choices=choices)], max_tokens=12
        )
        return answer.is_success and answer.json()["choices"][0]["text"] in choices

    with streaming_bystander(server), ThreadPoolExecutor(32) as pool:
        assert all(pool.map(send, range(1, 33)))


@pytest.mark.once
def test_costly_specs_are_remembered_and_cheap_ones_do_not_wait(server):
    costly = [
        spec("json_schema", schema=endless_for_llguidance(n)) for n in range(1, 17)
    ]

    def send(processor):
        return server.complete(logits_processors=[processor])

    def counted(what):
        return server.metric(f"constraint_{what}", **SPECS)

    queries = counted("cache_queries_total")
    with streaming_bystander(server), ThreadPoolExecutor(16) as pool:
        waiting = [pool.submit(send, each) for each in costly]
        wait_until(lambda: counted("cache_queries_total") == queries + 16)
        assert send(spec("ban_tokens", ids=[5])).is_success
        assert send(spec("regex", pattern="cheap and new")).is_success
        assert sum(not each.done() for each in waiting) >= 8
        first = [refusal(each.result()) for each in waiting]
        trials = counted("compile_seconds_count")
        assert [refusal(answer) for answer in pool.map(send, costly)] == first
    assert all(status == 400 and "too costly" in text for status, text in first)
    assert counted("compile_seconds_count") == trials


@pytest.mark.once
def test_a_shared_trial_is_judged_by_each_requests_own_budget(server):
    def send(*processors):
        return server.complete(logits_processors=list(processors), max_tokens=1)

    def array(length):
        return spec("json_schema", schema=slow_for_llguidance(int(length)))

    def seconds_for(processor):
        before = server.metric("constraint_compile_seconds_sum", **SPECS)
        assert send(processor).is_success
        return server.metric("constraint_compile_seconds_sum", **SPECS) - before

    length = 1000
    while (seconds := seconds_for(array(length))) < 0.21:
        length *= 1.5
    # Each repeat is charged, so this leaves less than one more would take.
    nearly_spent, shared = [array(length)] * int(3 / seconds), array(2 * length)
    with streaming_bystander(server), ThreadPoolExecutor() as pool:
        first, second = (
            pool.submit(send, *nearly_spent, shared),
            pool.submit(send, shared),
        )
        assert second.result().is_success
    status, message = refusal(first.result())
    assert status == 400 and f"[{len(nearly_spent)}]" in message
    assert "3 s of processor time" in message


@pytest.mark.once
def test_without_file_descriptors_the_answer_is_a_503(server):
    process, body = psutil.Process(server.process.pid), {"pattern": "b{1,7}"}
    for helper in server.trial_processes():
        helper.kill()
    limits = process.rlimit(resource.RLIMIT_NOFILE)
    with streaming_bystander(server):
        server.complete()  # Its connection stays open.
        taken = set(map(int, os.listdir(f"/proc/{process.pid}/fd")))
        lowest_free = min({*range(17)} - taken | {16})
        process.rlimit(resource.RLIMIT_NOFILE, (lowest_free, limits[1]))
        try:
            answer = server.complete(logits_processors=[spec("regex", **body)])
        finally:
            process.rlimit(resource.RLIMIT_NOFILE, limits)
    status, message = refusal(answer)
    assert status == 503 and "Too many open files" in message
    assert server.complete(logits_processors=[spec("regex", **body)]).is_success
    assert server.metric("logits_processor_failures_total", outcome="overloaded")


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_is_counted_once_by_name(server, stream):
    def counts():
        return (
            server.metric("logits_processor_requests_total", name=FAULTY),
            server.metric("logits_processor_failures_total", name=FAULTY),
        )

    def errors():
        return server.metric("request_success_total", finished_reason="error")

    (requests, failures), earlier_errors = counts(), errors()
    processors = [spec("ban_tokens", ids=[5]), faulty("raise", at=1)]
    with streaming_bystander(server):
        answer = server.complete(
            logits_processors=processors, stream=stream, prompt=[PROMPT] * 2, n=2
        )
    assert "ZeroDivisionError" in answer.text
    assert counts() == (requests + 1, failures + 1)
    assert not server.metric(
        "logits_processor_failures_total", name="ban_tokens", outcome="failed"
    )
    if V1:  # 0.3.3 does not count finished requests at all.
        assert errors() > earlier_errors
        assert 0 <= server.metric("request_queue_time_seconds_sum") < 1e5


@pytest.mark.once
def test_a_made_up_name_is_no_label(server):
    unknown = {"name": "(unknown)", "outcome": "refused"}
    before = server.metric("logits_processor_failures_total", **unknown)
    assert server.complete(logits_processors=[spec("made-up")]).status_code == 400
    assert server.metric("logits_processor_failures_total", **unknown) == before + 1
    assert "made-up" not in server.http.get("/metrics/", follow_redirects=True).text


@pytest.mark.once
def test_compile_time_and_cache_hits(server):
    def counts():
        names = ("cache_queries_total", "cache_hits_total", "compile_seconds_count")
        return [server.metric(f"constraint_{name}", **SPECS) for name in names]

    queries, hits, trials = counts()
    for _ in range(3):
        server.complete(logits_processors=[spec("regex", pattern="counted[0-9]")])
    assert counts() == [queries + 3, hits + 2, trials + 1]


@pytest.mark.once
def test_the_list_of_processors(server, large_server):
    listed = server.http.get("/v1/logits_processors").json()["data"]
    arguments = {entry["name"]: entry["arguments"] for entry in listed}
    assert arguments["no_repeat_ngram"] == [
        {"name": "size", "type": "int", "required": True},
        {"name": "window", "type": "int | None", "required": False},
        {"name": "include_prompt", "type": "bool", "required": False},
    ]
    assert [each["name"] for each in arguments[FAULTY]] == ["how", "at"]
    assert "regex" in arguments and "outlines" not in arguments

    assert large_server.http.get("/v1/logits_processors").is_success
    wrong = {"Authorization": "Bearer wrong"}
    answer = large_server.http.get("/v1/logits_processors", headers=wrong)
    assert answer.status_code == 401
