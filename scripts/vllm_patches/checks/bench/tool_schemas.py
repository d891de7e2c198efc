"""A corpus's schemas of objects as strict tools, in a JSON style and in an XML style.

`make bench SUITE=tools CORPUS=file` runs only this, and `SUITE=schemas` includes it.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ...host.errors import say
from . import outcome_tables, outcomes
from .corpus import run_on
from .outcomes import Judged

PARSERS = ("hermes", "qwen3_coder")
EXACT_SHARE, LARGE = 0.98, 400
"""In a corpus of `LARGE` tools that share is the goal. Below, all are.

A large one is judged only in JSON, as stock takes minutes for some schemas in XML.
"""


def judge(ours: Path, stock: Path, entries: list[dict[str, Any]]) -> list[str]:
    """The goals that are missed. It prints tables, and writes outcomes to `dist/`."""
    tools = [_as_tool(entry) for entry in entries if _is_an_object(entry["schema"])]
    if not tools:
        say("No schema is of type object, so none is judged as a tool.")
        return []
    parsers = PARSERS[:1] if len(tools) >= LARGE else PARSERS
    return [
        f"as {parser} tools, {goal}"
        for parser in parsers
        for goal in _judge(ours, stock, tools, parser)
    ]


def _judge(
    ours: Path, stock: Path, tools: list[dict[str, Any]], parser: str
) -> list[str]:
    say(f"Judging {len(tools):,} schemas as {parser} tools, here and on stock")
    with ThreadPoolExecutor() as pool:
        reports = pool.map(
            lambda python: run_on(python, "bench_tool_schemas.py", tools, parser),
            (ours, stock),
        )
    results = [outcomes.judged(*each) for each in zip(tools, *reports, strict=True)]
    outcome_tables.show(f"As strict {parser} tools", results, f"tools-{parser}.jsonl")
    return outcomes.missed_goals(results) + _missed_share(results)


def _missed_share(results: list[Judged]) -> list[str]:
    exact = sum(r.patched[:2] == ("passed", "exact") for r in results)
    goal = 1 if len(results) < LARGE else EXACT_SHARE
    if exact >= goal * len(results):
        return []
    return [f"{goal:.0%} exact: {exact:,} of {len(results):,}"]


def _is_an_object(schema: Any) -> bool:
    """Pydantic puts a recursive model behind a `$ref`."""
    if not isinstance(schema, dict):
        return False
    name = str(schema.get("$ref")).removeprefix("#/$defs/")
    named = schema.get("$defs")
    target = named.get(name) if isinstance(named, dict) else None
    return any(
        isinstance(each, dict) and each.get("type") == "object"
        for each in (schema, target)
    )


def _as_tool(entry: dict[str, Any]) -> dict[str, Any]:
    """The entry without the instances that are no arguments, as XML has no such."""
    return entry | {"tests": [t for t in entry["tests"] if isinstance(t["data"], dict)]}
