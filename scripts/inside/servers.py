"""Starts a server on loopback, for the demo, benchmarks and acceptance checks."""

import socket
import subprocess
import sys
import time
from contextlib import closing
from http.client import HTTPConnection

import openai


def start(command: list[str]) -> tuple["subprocess.Popen[bytes]", openai.OpenAI]:
    """The ready server and a client. It ends with this script's process group."""
    port = free_port()
    server = subprocess.Popen([*command, "--host=127.0.0.1", f"--port={port}"])
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-")
    while not is_healthy(port):
        if server.poll() is not None:
            sys.exit("The server ended before it was ready.")
        time.sleep(0.05)
    return server, client


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_healthy(port: int) -> bool:
    with closing(HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False
