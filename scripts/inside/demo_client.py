"""Writes what an unchanged openai client gets from a default server of this vLLM."""

import json
import sys
from pathlib import Path

import openai
from pydantic import BaseModel, ValidationError

import servers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Pancakes are made of flour, milk and eggs."


class Recipe(BaseModel):  # type: ignore[misc]
    name: str
    ingredients: set[str]


def ask(client: openai.OpenAI) -> tuple[bool, str]:
    """Whether the client is left without a recipe, and what it gets."""
    try:
        answer = client.chat.completions.parse(
            model=MODEL,
            messages=[{"role": "user", "content": QUESTION}],
            response_format=Recipe,
            temperature=0,
        )
    except (
        openai.BadRequestError,
        openai.LengthFinishReasonError,
        ValidationError,
    ) as e:
        return True, f"{type(e).__name__}: {e}"
    recipe = answer.choices[0].message.parsed
    return recipe is None, repr(recipe)


def main() -> None:
    command = [str(Path(sys.executable).with_name("vllm")), "serve", MODEL]
    command += ["--dtype=float32", "--enforce-eager", "--max-model-len=256"]
    server, client = servers.start([*command, f"--kv-cache-memory-bytes={1 << 28}"])
    report = {"question": QUESTION, "result": ask(client)}
    server.terminate()
    server.wait()
    Path(sys.argv[1]).write_text(json.dumps(report))


if __name__ == "__main__":
    main()
