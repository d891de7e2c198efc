"""Another client, who streams from a server and asks for its health meanwhile."""

import contextlib
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from engines import PROMPT, wait_until


class Bystander:
    def __init__(self, server):
        self.server = server
        self.body = {"model": "tiny", "prompt": PROMPT, "temperature": 0}
        self.body |= {"max_tokens": 24, "ignore_eos": True}
        self.right = server.complete(**self.body).json()["choices"][0]["text"]
        self.chunks = self.health_checks = 0
        self.longest_gap = self.slowest_health = 0.0
        self.over = threading.Event()

    def client(self):
        """With a connection of its own, which stays open."""
        http = self.server.http
        return httpx.Client(
            base_url=http.base_url, headers=http.headers, timeout=120, trust_env=False
        )

    def stream(self):
        body = self.body | {"stream": True}
        with self.client() as http:
            while not self.over.is_set():
                with http.stream("POST", "/v1/completions", json=body) as answer:
                    answer.raise_for_status()
                    self.read(answer)

    def read(self, answer):
        """The wait for a first token is no gap: that is the queue."""
        text, last = "", None
        for line in answer.iter_lines():
            if self.over.is_set():
                return
            if line.startswith("data: {"):
                text += json.loads(line[6:])["choices"][0]["text"]
                assert self.right.startswith(text), (text, self.right)
                now = time.monotonic()
                self.longest_gap, last = max(self.longest_gap, now - (last or now)), now
                self.chunks += 1
        assert text == self.right

    def watch_health(self):
        with self.client() as http:
            while not self.over.wait(0.1):
                start = time.monotonic()
                http.get("/health").raise_for_status()
                self.slowest_health = max(self.slowest_health, time.monotonic() - start)
                self.health_checks += 1

    def progress(self):
        return self.chunks, self.health_checks

    def is_served_before(self, pending):
        """Whether it gets several tokens and health answers while `pending` waits."""
        chunks, checks = self.progress()
        wait_until(
            lambda: (
                pending.done()
                or (self.chunks > chunks + 3 and self.health_checks > checks + 3)
            )
        )
        return not pending.done()


@contextlib.contextmanager
def streaming_bystander(server):
    """It must be served before and after the block, and always get the right text."""
    bystander = Bystander(server)

    def wait_for_more():
        chunks, checks = bystander.progress()
        wait_until(
            lambda: (
                any(task.done() for task in tasks)
                or (bystander.chunks > chunks and bystander.health_checks > checks)
            )
        )

    with ThreadPoolExecutor(2) as pool:
        tasks = [pool.submit(bystander.stream), pool.submit(bystander.watch_health)]
        try:
            wait_for_more()
            yield bystander
            wait_for_more()
        finally:
            bystander.over.set()
        for task in tasks:
            task.result()
