"""A storm of requests at and around every limit, beside steady valid traffic."""

import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from engines import wait_until
from scenarios import expected
from storm_requests import draw

ERROR_EVENT = 'data: {"error"'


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
                text = next(answer.iter_lines())
                if not text.startswith(ERROR_EVENT):
                    return "disconnected", ""
            else:
                text = answer.read().decode()
    except httpx.TimeoutException:
        return ("disconnected" if patience else "hung"), ""
    except httpx.TransportError as error:
        return "broken", repr(error)
    for line in text.splitlines():
        if line.startswith(ERROR_EVENT):
            return json.loads(line[6:])["error"]["code"], line
    return answer.status_code, text


def unfinished(server):
    names = ("vllm:num_requests_running{", "vllm:num_requests_waiting{")
    lines = server.http.get("/metrics").text.splitlines()
    counts = [float(line.split()[-1]) for line in lines if line.startswith(names)]
    assert len(counts) == 2
    return sum(counts)


def test_no_request_harms_another(server, runner, pytestconfig):
    count = pytestconfig.getoption("storm_requests") or {"cpu": 700, "gpu": 120}[runner]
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
                results += pool.map(lambda request: send(server, *request[:2]), part)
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
        for (body, _, right), (status, text) in zip(requests, results, strict=True)
        if status not in (*right, "disconnected")
    ]
    assert not wrong, "\n".join(wrong)
    assert set(outcomes) == {"200", "400", "disconnected"}
    assert bystanders and all(bystanders)
    wait_until(lambda: unfinished(server) == 0)
