"""The processor-health patch."""

import multiprocessing
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import QueueHandler

import pytest

from engines import serve, wait_until
from processors import spec

STALLER = "processors:Staller"


@pytest.mark.timeout(300)
def test_health_fails_while_a_processor_does_not_return(
    padded, tmp_path_factory, monkeypatch
):
    folder = tmp_path_factory.mktemp("s")  # A socket's path must be short.
    monkeypatch.setenv("VLLM_MAX_PROCESSOR_SECONDS", "1")
    monkeypatch.setenv("VLLM_RPC_BASE_PATH", str(folder))
    flags = [f"--allowed-logits-processors={STALLER}", "--api-server-count=2"]
    with (
        serve(padded, folder / "log", *flags) as server,
        ThreadPoolExecutor(1) as thread,
    ):

        def statuses():
            """On new connections, which reach either front end."""
            headers = {"Connection": "close"}
            return {
                server.http.get("/health", headers=headers).status_code
                for _ in range(9)
            }

        for holds_the_lock, line in (True, "Health check failed"), (False, "It is at"):
            flag = folder / f"go on {holds_the_lock}"
            staller = spec(STALLER, until=str(flag), holds_the_lock=holds_the_lock)
            answer = thread.submit(server.complete, logits_processors=[staller])
            try:
                wait_until(lambda: statuses() == {503})
                wait_until(lambda: line in server.log.read_text())  # noqa: B023
            finally:
                flag.touch()
            assert answer.result().status_code == 200 and statuses() == {200}
    assert f"[0] ({STALLER}) has not returned for 1 s" in server.log.read_text()


class NeverPrepared:
    @staticmethod
    def prepare_spec():
        threading.Event().wait()


def leave_a_preparation_waiting():
    from vllm.logits_specs import LogitsSpec, Registry, Vocabulary
    from vllm.logits_specs.preparing import Preparer, logger

    logged, name = queue.SimpleQueue(), f"{__name__}:NeverPrepared"
    logger.addHandler(QueueHandler(logged))
    registry = Registry(Vocabulary(8, lambda: None), [name])
    next(Preparer(registry).prepare(LogitsSpec(name, {})))
    assert f"of {name} has not returned for 0.1 s" in logged.get(timeout=30).message


@pytest.mark.once
def test_a_stalled_preparation_is_logged_and_lets_its_process_end(monkeypatch):
    monkeypatch.setenv("VLLM_MAX_PROCESSOR_SECONDS", "0.1")
    front_end = multiprocessing.get_context("spawn").Process(
        target=leave_a_preparation_waiting
    )
    front_end.start()
    try:
        front_end.join(120)
        assert front_end.exitcode == 0
    finally:
        front_end.kill()


def watch_and_list(folder):
    from vllm.logits_specs.v1.stalls import watch_this_worker

    watch_this_worker("1")
    assert len(list(folder.iterdir())) == 1


@pytest.mark.once
def test_a_worker_removes_its_note(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RPC_BASE_PATH", str(tmp_path))
    worker = multiprocessing.get_context("spawn").Process(
        target=watch_and_list, args=[tmp_path]
    )
    worker.start()
    worker.join()
    assert worker.exitcode == 0 and not list(tmp_path.iterdir())
