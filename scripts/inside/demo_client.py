"""Writes what an unchanged openai client gets from a default server of this vLLM."""

import json
import sys
from pathlib import Path

from pydantic import BaseModel

import servers
from unchanged_client import call, parse

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Pancakes are made of flour, milk and eggs."


class Recipe(BaseModel):  # type: ignore[misc]
    name: str
    ingredients: set[str]


def main() -> None:
    command = [str(Path(sys.executable).with_name("vllm")), "serve", MODEL]
    command += ["--dtype=float32", "--enforce-eager", "--max-model-len=256"]
    command += ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    server, client = servers.start([*command, f"--kv-cache-memory-bytes={1 << 28}"])
    asked = client, MODEL, QUESTION, Recipe
    report = {"question": QUESTION, "result": parse(*asked), "call": call(*asked)}
    server.terminate()
    server.wait()
    Path(sys.argv[1]).write_text(json.dumps(report))


if __name__ == "__main__":
    main()
