"""What the verdicts of `bench_schemas.py` make of a schema, on both sides."""

import json
from typing import Any, NamedTuple

TITLES = {
    "passed": "Pass",
    "refused": "Refused",
    "blocked": "Blocks a valid instance",
    "widened": "Admits an invalid instance",
    "failed": "Fails midway",
}


class Outcome(NamedTuple):
    name: str
    """A key of `TITLES`."""
    backend: str | None
    cause: str | None = None

    @property
    def is_served(self) -> bool:
        return self.name not in ("refused", "failed")


class Judged(NamedTuple):
    entry: dict[str, Any]
    patched: Outcome
    stock: Outcome
    left_out: dict[int, str]
    """By an instance's index, our verdict: "undeclared" or "typeless"."""


def judged(
    entry: dict[str, Any], ours: dict[str, Any], stocks: dict[str, Any]
) -> Judged:
    """Both outcomes, from both reports.

    They leave out a valid instance that only the rule for undeclared keys blocks here,
    if stock serves the schema and blocks it too.
    """
    both = zip(ours.get("verdicts", ()), stocks.get("verdicts", ()), strict=False)
    left_out = {
        index: own
        for index, (own, other) in enumerate(both)
        if own in ("undeclared", "typeless") and other == "blocked"
    }
    patched, stock = (_worst(entry, each, left_out) for each in (ours, stocks))
    return Judged(entry, patched, stock, left_out)


def _worst(
    entry: dict[str, Any], report: dict[str, Any], left_out: dict[int, str]
) -> Outcome:
    backend = report.get("backend")
    if "fault" in report:
        return Outcome(report["fault"], backend, report["cause"])
    outcome = Outcome("passed", backend)
    for index, test in enumerate(entry["tests"]):
        verdict = report["verdicts"][index]
        is_allowed = verdict in ("allowed", "garbled")
        if (is_allowed == test["valid"] and verdict != "garbled") or index in left_out:
            continue
        text = json.dumps(test["data"], ensure_ascii=False)[:300]
        if is_allowed:
            return Outcome("widened", backend, text)
        outcome = Outcome("blocked", backend, text)
    return outcome


def missed_goals(results: list[Judged]) -> list[str]:
    """A phrase for each goal that our side misses, with some of the schemas' names."""
    faulty: dict[str, list[Judged]] = {
        "admit an invalid instance": [
            r for r in results if r.patched.name == "widened"
        ],
        "fail midway": [r for r in results if r.patched.name == "failed"],
        "pass only on stock": only_on_stock(results),
    }
    return [
        f"schemas that {fault}: {len(found):,}, such as {found[0].entry.get('name')}"
        for fault, found in faulty.items()
        if found
    ]


def only_on_stock(results: list[Judged]) -> list[Judged]:
    """The schemas that pass there and not here."""
    return [r for r in results if r.stock.name == "passed" != r.patched.name]
