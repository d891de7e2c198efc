"""A storm of requests at and around every limit, beside a stream and health checks."""

import json
import random
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from adapters import save_adapter
from bystander import streaming_bystander
from engines import RELEASE
from routes import COMPLETIONS, LEAST, send
from storm_products import draw_product
from storm_requests import draw

CLIENTS = 4


def load_adapters(server, model, folder):
    """The server keeps one at a time, so it must read the deleted one again."""
    for name in ("deleted", "first", "second"):
        save_adapter(folder / name, model, targets=["q_proj"], init_lora_weights=False)
        body = {"lora_name": name, "lora_path": str(folder / name)}
        server.http.post("/v1/load_lora_adapter", json=body).raise_for_status()
    shutil.rmtree(folder / "deleted")


def storm(count):
    """Half single fields and their combinations, and half products, shuffled."""
    rng = random.Random(0)
    requests = [*draw(count // 2), *(draw_product(rng) for _ in range(count // 2))]
    rng.shuffle(requests)
    return requests


def megabytes(server):
    """A trial's memory is given back when it ends, so it is left out."""
    total = 0
    for process in set(server.family()) - set(server.trial_processes()):
        with suppress(psutil.NoSuchProcess):  # A dropped request's trial just ended.
            total += process.memory_info().rss
    return total / 1e6


def is_second_backend(status, text):
    """Whether it is the refusal by which upstream's 0.34.0 keeps to one backend."""
    return (RELEASE, status) == ("0.34.0", 400) and "one backend per engine" in text


def test_no_request_harms_another(full_server, padded, runner, tmp_path, pytestconfig):
    server = full_server
    count = pytestconfig.getoption("storm_requests") or {"cpu": 700, "gpu": 100}[runner]
    load_adapters(server, padded, tmp_path)
    requests, results, memory, gaps = storm(count), [], [], []
    with streaming_bystander(server) as bystander, ThreadPoolExecutor(CLIENTS) as pool:
        for quarter in range(4):
            part = requests[quarter * count // 4 : (quarter + 1) * count // 4]
            results += pool.map(lambda request: send(server, *request[:3]), part)
            memory.append(megabytes(server))
            gaps.append(bystander.longest_gap)
            bystander.longest_gap = 0.0

    outcomes = Counter(str(status) for status, _ in results)
    wrong = [
        f"{status} {text:.300} for {route} {json.dumps(fields):.400}"
        for (route, fields, _, right), (status, text) in zip(
            requests, results, strict=True
        )
        if status not in (*right, "disconnected")
        and not is_second_backend(status, text)
    ]
    assert not wrong, "\n".join(wrong)
    assert {"200", "400", "disconnected"} <= set(outcomes)
    assert {route for route, *_ in requests} == set(LEAST)
    server.wait_until_idle()

    if path := pytestconfig.getoption("storm_report"):
        plain = [(server, COMPLETIONS, {})] * count
        with (
            streaming_bystander(server) as control,
            ThreadPoolExecutor(CLIENTS) as pool,
        ):
            assert {
                status for status, _ in pool.map(send, *zip(*plain, strict=True))
            } == {200}
        report = {
            "outcomes": outcomes,
            "must_be_served": sum(right == {200} for *_, right in requests),
            "health_checks": bystander.health_checks,
            "slowest_health": bystander.slowest_health,
            "gaps": gaps,
            "control_gap": control.longest_gap,
            "memory": memory,
        }
        Path(path).write_text(json.dumps(report))
