"""Checks of constraints and jumps. A random model follows none by itself."""

import json
import re
from typing import Any, Literal

import torch
from pydantic import BaseModel, Field

import unchanged_client

from ..served import PROMPT, ROUNDING, Served, require

_LETTERS, _FORCED = "ABCDEFGH", "QRSTUVWXYZ" * 2
_PATTERN = f"[{_LETTERS}]{_FORCED}[{_LETTERS}]{{3}}"
"""The tokenizer has one token for each capital, and none for several."""
_JUMPING: dict[str, Any] = {"structured_outputs": {"regex": _PATTERN}, "max_tokens": 30}
_NO_RUNS: dict[str, Any] = {"frequency_penalty": 2}
"""Where it may indent, a random model can do so until its tokens run out."""


class Pair(BaseModel):  # type: ignore[misc]
    of: set[Literal[1, 2]] = Field(min_length=2)


def response_format(served: Served) -> None:
    """The openai client parses a set, and an object with free keys has none twice."""
    asked = served.client, served.model, "bada", Pair
    is_wrong, answer = unchanged_client.parse(*asked, max_tokens=80, **_NO_RUNS)
    require(not is_wrong, answer)

    schema: dict[str, Any] = {"type": "object", "minProperties": 3}
    schema["patternProperties"] = {"^[A-C]$": {"const": 1}}
    schema["additionalProperties"] = False
    compact = {"json": schema, "disable_any_whitespace": True}
    drawn = {"n": 3, "temperature": 1, "seed": 0, "max_tokens": 30}
    for choice in served.choices(structured_outputs=compact, **drawn):
        keys = [key for key, _ in json.loads(choice["text"], object_pairs_hook=list)]
        require(sorted(keys) == list("ABC"), f"The keys are wrong: {choice['text']}")


def tool_calls(served: Served) -> None:
    """A named tool without `strict` gets arguments that pydantic accepts."""
    asked = served.client, served.model, "bada", Pair
    options: dict[str, Any] = {"max_tokens": 120, "parallel_tool_calls": False}
    is_wrong, answer = unchanged_client.call(*asked, **options | _NO_RUNS)
    require(not is_wrong, answer)


def guided_fields(served: Served) -> None:
    """Each of the four holds."""
    fields: dict[str, Any] = {
        "guided_regex": "4[12]",
        "guided_choice": ["41", "42"],
        "guided_json": {"enum": [41, 42]},
        "guided_grammar": 'start: "4" ("1" | "2")',
    }
    ignored = [
        name
        for name, value in fields.items()
        if served.choices(**{name: value})[0]["text"].strip() not in ("41", "42")
    ]
    require(not ignored, f"The answer does not follow {', '.join(ignored)}.")


def jump_forward(served: Served) -> None:
    """Twenty forced tokens take no steps of their own."""
    before = served.steps()
    (choice,) = served.choices(**_JUMPING)
    steps, count = served.steps() - before, len(choice["token_ids"])
    require(re.fullmatch(_PATTERN, choice["text"]), f"It wrote {choice['text']!r}.")
    # Drafts alone could save two steps in three.
    require(0 < steps < count / 4, f"{count} tokens took {steps} steps.")


def rollouts(served: Served) -> None:
    """A rollout jumps, and its logprobs are transformers' over the allowed ids."""
    temperature = 0.8
    (choice,) = served.choices(**_JUMPING, temperature=temperature, seed=0, logprobs=0)
    require(re.fullmatch(_PATTERN, choice["text"]), f"It wrote {choice['text']!r}.")
    jumped = set(choice.get("jumped_positions") or ())
    require(
        jumped >= set(range(2, len(_FORCED))), f"It lists {len(jumped)} jumped tokens."
    )

    ids, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    pieces = [f"<0x{ord(letter):X}>" for letter in _LETTERS]
    letters = served.models.tokenizer.convert_tokens_to_ids(pieces)
    logits = served.reference.logits(PROMPT, ids) / temperature
    for id_, scores, given in zip(ids, logits, logprobs, strict=True):
        allowed = letters if id_ in letters else [id_]
        right = float(scores[id_] - torch.logsumexp(scores[allowed], 0))
        fault = f"A logprob is {given:.2f}, and a trainer's {right:.2f}."
        require(abs(given - right) < ROUNDING, fault)
