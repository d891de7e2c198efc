"""Judges each instance of a corpus as the arguments of a required, strict tool.

Its arguments are a parser's name and a JSON file of the corpus. It reports as
`bench_schemas.py` does, with the further verdicts of `verdict_on_parsed`.
"""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import bench_schemas
from bench_inputs import tool
from bench_schemas import MODEL, is_generated, is_shown_blocked, judge_all
from served_schemas import PatchedServer, Served
from tool_requests import ToolRequest, tokenizer_with_markers
from written_calls import NAME, WRITERS, verdict_on_parsed


def why_blocked(strictly: Callable[[], Served], schema: Any, test: Any) -> str:
    """The verdict on a valid instance that `exact` blocks in a call.

    A tag has no form without the rule for undeclared keys, so the plain schema tells.
    """
    with suppress(ValueError, RuntimeError):
        if (found := bench_schemas.verdict(strictly(), schema, test)) != "allowed":
            return found
    return "blocked"


def serve(parser: str, schema: Any) -> tuple[Served, Callable[[Any], str]]:
    """The tool as it is served, and what gives the verdict on each of its tests."""
    server = bench_schemas.server()
    tokenizer, tools = server.tokenizer, [tool(NAME, schema, strict=True)]
    request = ToolRequest(parser, tokenizer, tools=tools, tool_choice="required")
    served = server.serve_params(request.params(1))
    strictly = None
    if isinstance(server, PatchedServer) and served.backend == "exact":
        strictly = cache(partial(server.with_declared_keys, schema))

    def verdict(test: dict[str, Any]) -> str:
        text = WRITERS[parser](test["data"])
        ids = tokenizer.encode(text, add_special_tokens=False)
        ended = [*ids, tokenizer.eos_token_id]
        if not test["valid"] and is_shown_blocked(served, ended):
            return "blocked"
        if is_generated(served, ended):
            return verdict_on_parsed(schema, test, request.arguments(text, ids))
        if test["valid"] and strictly:
            return why_blocked(strictly, schema, test)
        return "blocked"

    return served, verdict


if __name__ == "__main__":
    bench_schemas.OPTIONS["tokenizer"] = tokenizer_with_markers(MODEL, Path("markers"))
    corpus = json.loads(Path(sys.argv[3]).read_text())
    reports = judge_all(corpus, partial(serve, sys.argv[2]))
    Path(sys.argv[1]).write_text(json.dumps(reports))
