"""`make demo` over HTTP. Runs in the patched environment and writes JSON."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jsonschema
import lark
import openai

from installed import V1

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 20},
        "country": {"type": "string", "maxLength": 20},
        "is_capital": {"type": "boolean"},
    },
    "required": ["city", "country", "is_capital"],
    "additionalProperties": False,
}
GRAMMAR = """
start: "SELECT " column (", " column)? " FROM users WHERE age " ("<" | ">") " " INT ";"
column: "name" | "email" | "age"
%import common.INT
"""


def start_server(pinned_command: str) -> openai.OpenAI:
    """A client of the ready server, which ends with this script's process group."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    program, *arguments = pinned_command.split()
    command = [str(Path(sys.executable).parent / program), *arguments]
    if V1:
        command += [MODEL, f"--kv-cache-memory-bytes={1 << 28}"]
    else:
        command += [f"--model={MODEL}", "--swap-space=1"]
    command += ["--host=127.0.0.1", f"--port={port}", "--dtype=float32"]
    command += ["--enforce-eager", "--max-model-len=256"]
    server = subprocess.Popen(command)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-")
    while server.poll() is None:
        try:
            client.models.list()
            return client
        except openai.APIConnectionError:
            time.sleep(1)
    sys.exit("The server ended before it was ready.")


def ask(
    client: openai.OpenAI,
    question: str,
    spec: dict[str, Any],
    checker: str,
    check: Callable[[str], object],
) -> dict[str, Any]:
    answer = client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": question}],
        temperature=0,
        max_tokens=100,
        extra_body={"logits_processors": [spec]},
    )
    text, valid = answer.choices[0].message.content, True
    try:
        check(text)
    except (ValueError, jsonschema.ValidationError, lark.LarkError):
        valid = False
    shown = {"name": spec["name"], "question": question, "checker": checker}
    return shown | {"text": text, "valid": valid}


def main() -> None:
    client = start_server(sys.argv[2])
    answers = [
        ask(
            client,
            "Describe Paris in JSON.",
            {"name": "json_schema", "args": {"schema": SCHEMA}},
            "jsonschema",
            lambda text: jsonschema.validate(json.loads(text), SCHEMA),
        ),
        ask(
            client,
            "Write SQL for the name of all users older than 30.",
            {"name": "grammar", "args": {"grammar": GRAMMAR}},
            "lark",
            lark.Lark(GRAMMAR).parse,
        ),
    ]
    Path(sys.argv[1]).write_text(json.dumps({"model": MODEL, "answers": answers}))


if __name__ == "__main__":
    main()
