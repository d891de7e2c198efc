"""Reads the JUnit report of a pytest run."""

from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

Outcome = Literal["passed", "failed", "error", "skipped"]
"""A test "failed" in its own body; an "error" is in collection, set-up or teardown."""

_BY_TAG: dict[str, Outcome] = {
    "failure": "failed",
    "error": "error",
    "skipped": "skipped",
}


def outcomes(report: Path) -> dict[str, Outcome]:
    """Each test's outcome, by its name. Empty if pytest wrote no report."""
    tags: dict[str, set[str]] = {}
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        # A test that fails and then breaks in teardown is listed twice.
        name = f"{case.get('classname')}::{case.get('name')}"
        tags.setdefault(name, set()).update(part.tag for part in case)
    return {
        name: next((_BY_TAG[tag] for tag in _BY_TAG if tag in found), "passed")
        for name, found in tags.items()
    }
