"""Asks for a pydantic model as an openai client does that knows nothing of the patches.

Each function returns whether the client is left without an instance, and what it gets.
"""

from typing import Any

import openai
from pydantic import BaseModel, ValidationError


def parse(
    client: openai.OpenAI, model: str, question: str, kind: type[BaseModel], **more: Any
) -> tuple[bool, str]:
    """Ask by `response_format`."""
    try:
        answer = client.chat.completions.parse(
            model=model,
            messages=[{"role": "user", "content": question}],
            response_format=kind,
            temperature=0,
            **more,
        )
    except (
        openai.BadRequestError,
        openai.LengthFinishReasonError,
        ValidationError,
    ) as e:
        return True, f"{type(e).__name__}: {e}"
    parsed = answer.choices[0].message.parsed
    return parsed is None, repr(parsed)


def call(
    client: openai.OpenAI, model: str, question: str, kind: type[BaseModel], **more: Any
) -> tuple[bool, str]:
    """Ask by a named tool without `strict`."""
    function = {"name": "save", "parameters": kind.model_json_schema()}
    answer = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": question}],
        tools=[{"type": "function", "function": function}],
        tool_choice={"type": "function", "function": {"name": "save"}},
        temperature=0,
        **more,
    )
    calls = answer.choices[0].message.tool_calls
    arguments = calls[0].function.arguments if calls else ""
    try:
        kind.model_validate_json(arguments)
    except ValidationError:
        shown = f"{arguments:.100}  (pydantic REJECTS it)"
        return True, shown if calls else "The answer has no call."
    return False, f"{arguments}  (pydantic accepts it)"
