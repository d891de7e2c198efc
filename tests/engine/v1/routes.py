"""The generation routes: the least that each takes, and how to read its answer."""

import json

import httpx

from engines import PROMPT

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
BATCH, RESPONSES = "/v1/chat/completions/batch", "/v1/responses"
MESSAGES, TOKENS = "/v1/messages", "/inference/v1/generate"
SCORING = "/generative_scoring"

_SAID = [{"role": "user", "content": "bada"}]
LEAST = {
    COMPLETIONS: {"prompt": PROMPT, "max_tokens": 3},
    CHAT: {"messages": _SAID, "max_tokens": 3},
    BATCH: {"messages": [_SAID, _SAID], "max_tokens": 3},
    RESPONSES: {"input": "bada", "max_output_tokens": 3},
    MESSAGES: {"messages": _SAID, "max_tokens": 3},
    TOKENS: {"token_ids": PROMPT, "sampling_params": {"max_tokens": 3}},
    SCORING: {"query": "bada", "items": ["ke", "lo"], "label_token_ids": [300, 301]},
}
WITH_SPECS = [COMPLETIONS, CHAT, BATCH, RESPONSES, MESSAGES]
WITH_SCHEMAS = [*WITH_SPECS, TOKENS]


def with_schema(route, schema):
    """The fields that ask this route for JSON of that schema."""
    named = {"name": "answer", "schema": schema}
    if route == RESPONSES:
        return {"text": {"format": {"type": "json_schema"} | named}}
    if route == MESSAGES:
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}
    if route == CHAT:
        return {"response_format": {"type": "json_schema", "json_schema": named}}
    own = {"structured_outputs": {"json": schema}}
    return {"sampling_params": own | {"max_tokens": 3}} if route == TOKENS else own


def send(server, route, fields, patience=None):
    """The status, also of an error inside a stream, and the text.

    With `patience`, the client hangs up after so many seconds, or at the first event.
    """
    body = {"model": "tiny"} | LEAST.get(route, {}) | fields
    options = {
        "content": json.dumps(body),
        "headers": {"Content-Type": "application/json"},
        "timeout": patience or 120,
    }
    try:
        with server.http.stream("POST", route, **options) as answer:
            if patience and body.get("stream") and answer.is_success:
                text = next(answer.iter_lines())
                if not _error_in(text):
                    return "disconnected", ""
            else:
                text = answer.read().decode()
    except httpx.TimeoutException:
        return ("disconnected" if patience else "hung"), ""
    except httpx.TransportError as error:
        return "broken", repr(error)
    for line in text.splitlines():
        if status := _error_in(line):
            return status, line
    return answer.status_code, text


def streamed_choices(text):
    """The choices of all events in a stream's text."""
    lines = (line[6:] for line in text.splitlines() if line.startswith("data: {"))
    return [choice for line in lines for choice in json.loads(line)["choices"]]


def _error_in(line):
    """The status that an error event stands for, or None for any other line."""
    event = json.loads(line[6:]) if line.startswith("data: {") else {}
    error = event if event.get("type") == "error" else {}
    if not (error := event.get("error") or error):
        return None
    code = str(error.get("code"))
    if code.isdigit():
        return int(code)
    return 400 if "invalid" in f"{code} {error.get('type')}" else 500
