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


def call(client: openai.OpenAI) -> tuple[bool, str]:
    """Whether a named tool without `strict` gets invalid arguments, and which."""
    function = {"name": "save", "parameters": Recipe.model_json_schema()}
    answer = client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": QUESTION}],
        tools=[{"type": "function", "function": function}],
        tool_choice={"type": "function", "function": {"name": "save"}},
        temperature=0,
    )
    calls = answer.choices[0].message.tool_calls
    arguments = calls[0].function.arguments if calls else ""
    try:
        Recipe.model_validate_json(arguments)
    except ValidationError:
        shown = f"{arguments:.100}  (pydantic REJECTS it)"
        return True, shown if calls else "The answer has no call."
    return False, f"{arguments}  (pydantic accepts it)"


def main() -> None:
    command = [str(Path(sys.executable).with_name("vllm")), "serve", MODEL]
    command += ["--dtype=float32", "--enforce-eager", "--max-model-len=256"]
    command += ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    server, client = servers.start([*command, f"--kv-cache-memory-bytes={1 << 28}"])
    report = {"question": QUESTION, "result": ask(client), "call": call(client)}
    server.terminate()
    server.wait()
    Path(sys.argv[1]).write_text(json.dumps(report))


if __name__ == "__main__":
    main()
