"""Starts a server on loopback, for the demo and the benchmarks."""

import socket
import subprocess
import sys
import time
from contextlib import closing
from http.client import HTTPConnection

import openai


def start(command: list[str]) -> tuple["subprocess.Popen[bytes]", openai.OpenAI]:
    """The ready server and a client. It ends with this script's process group."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server = subprocess.Popen([*command, "--host=127.0.0.1", f"--port={port}"])
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-")
    while not _is_healthy(port):
        if server.poll() is not None:
            sys.exit("The server ended before it was ready.")
        time.sleep(0.05)
    return server, client


def _is_healthy(port: int) -> bool:
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False
