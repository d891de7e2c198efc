"""`make demo` over HTTP. Runs in the patched environment and writes JSON."""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jsonschema
import lark
import openai
from transformers import AutoTokenizer

import servers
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
THINKING_TOKENS = 24


def tokenizer_that_can_reason() -> str:
    """A folder with the model's tokenizer, and `<think>` in place of unused tokens.

    The model was not trained to reason. It writes freely until a budget ends that.
    """
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder := "tokenizer")
    for path in Path(folder).glob("*.json"):
        text = path.read_text().replace("<issue_start>", "<think>")
        path.write_text(text.replace("<issue_closed>", "</think>"))
    return folder


def start_server(pinned_command: str) -> openai.OpenAI:
    """A client of the ready server, which ends with this script's process group."""
    program, *arguments = pinned_command.split()
    command = [str(Path(sys.executable).parent / program), *arguments]
    if V1:
        command += [
            MODEL,
            f"--kv-cache-memory-bytes={1 << 28}",
            "--reasoning-parser=qwen3",
        ]
        command += [f"--tokenizer={tokenizer_that_can_reason()}"]
    else:
        command += [f"--model={MODEL}", "--swap-space=1"]
    command += ["--dtype=float32", "--enforce-eager", "--max-model-len=256"]
    return servers.start(command)[1]


def ask(
    client: openai.OpenAI,
    question: str,
    spec: dict[str, Any],
    checker: str,
    check: Callable[[str], object],
    reason: bool = False,
) -> dict[str, Any]:
    """The answer, and whether `check` accepts it."""
    messages = [{"role": "user", "content": question}]
    body: dict[str, Any] = {"logits_processors": [spec]}
    if reason:
        messages[0]["content"] += "<think>"  # The budget counts from here.
        body |= dict.fromkeys(["thinking_token_budget", "min_tokens"], THINKING_TOKENS)
    elif V1:
        body["chat_template_kwargs"] = {"enable_thinking": False}
    answer = client.chat.completions.create(
        model=MODEL, messages=messages, temperature=0, max_tokens=100, extra_body=body
    )
    message = answer.choices[0].message
    text, valid = message.content or "", True
    try:
        check(text)
    except (ValueError, jsonschema.ValidationError, lark.LarkError):
        valid = False
    shown = {"name": spec["name"], "question": question, "checker": checker}
    reasoning = getattr(message, "reasoning", None)
    return shown | {"reasoning": reasoning, "text": text, "valid": valid}


def main() -> None:
    client = start_server(sys.argv[2])
    ask_for_json = partial(
        ask,
        client,
        spec={"name": "json_schema", "args": {"schema": SCHEMA}},
        checker="jsonschema",
        check=lambda text: jsonschema.validate(json.loads(text), SCHEMA),
    )
    answers = [
        ask_for_json("Describe Paris in JSON."),
        ask(
            client,
            "Write SQL for the name of all users older than 30.",
            {"name": "grammar", "args": {"grammar": GRAMMAR}},
            "lark",
            lark.Lark(GRAMMAR).parse,
        ),
    ]
    reasoned = (
        [ask_for_json("Which city has the Colosseum?", reason=True)] if V1 else []
    )
    report = {"model": MODEL, "answers": answers, "reasoned": reasoned}
    Path(sys.argv[1]).write_text(json.dumps(report))


if __name__ == "__main__":
    main()
