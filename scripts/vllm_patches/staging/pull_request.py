"""The text of a pull request, from upstream's template. No box gets ticked."""

import re
from pathlib import Path

from ..series.patch import Patch
from . import staged_tests

_TEMPLATE = ".github/PULL_REQUEST_TEMPLATE.md"
_PLAIN = "## Purpose\n\n## Changes\n\n## Test\n"


def text(upstream: Path, patch: Patch, needed: list[Patch], tests: Path) -> str:
    """The pull request's title and body, in Markdown."""
    path = upstream / _TEMPLATE
    template = path.read_text() if path.exists() else _PLAIN
    why = re.sub(r"(?ms)^Upstream-Status:.*", "", patch.body).strip()
    why += "".join(f"\n\nReported in {url}" for url in patch.field("Bug"))
    changes = [f"- Adds `{path}`" for path in patch.adds]
    changes += [f"- Edits `{path}`" for path in patch.edits]
    changes += [
        f"- Builds on an earlier commit here: {other.subject}" for other in needed
    ]
    sections = {
        "Motivation|Purpose": why,
        "Modifications|Changes": "\n".join(changes),
        "Result|Test": f"```sh\n{staged_tests.command(tests)}\n```\n\n"
        "TODO: run this, and paste pytest's summary and the commit.",
    }
    body = re.sub(r"(?s)<!--.*?--> *", "", template)
    for titles, content in sections.items():
        # What has no heading of its own goes first: upstream cuts off the end.
        heading = re.search(rf"(?m)^#+ +({titles}).*", body)
        at = heading.end() if heading else 0
        body = f"{body[:at]}\n\n{content}\n\n{body[at:]}"
    return re.sub(r"\n{3,}", "\n\n", f"Title: {patch.subject}\n\n{body}").strip() + "\n"
