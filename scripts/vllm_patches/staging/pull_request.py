"""The text of a pull request, from upstream's template. No box gets ticked."""

import re
from pathlib import Path

from ..series.for_upstream import Extras, Text
from ..series.patch import Patch
from . import message

_TEMPLATE = ".github/PULL_REQUEST_TEMPLATE.md"
_PLAIN = "## Purpose\n\n## Changes\n\n## Test\n"
# What upstream's contribution rules want stated. Only the sender can say it.
_STATEMENTS = [
    "TODO: search the open issues and pull requests, and say why this duplicates none.",
    "TODO: if output, accuracy or serving can change, add a model evaluation.",
    "TODO: state that AI assistance was used, by you or by the patch's authors, if so.",
    "TODO: credit any AI in each commit, with a trailer such as `Co-authored-by:`.",
    "TODO: confirm that you have reviewed every changed line, and can defend it.",
]


def text(upstream: Path, extras: Extras, earlier: list[Patch]) -> str:
    """The pull request's title and body, in Markdown."""
    path = upstream / _TEMPLATE
    template = path.read_text() if path.exists() else _PLAIN
    body = _filled(template, _sections(extras, earlier))
    return f"Title: {message.subject(extras.patch)}\n\n{body}\n"


def _sections(extras: Extras, earlier: list[Patch]) -> dict[str, list[str]]:
    """The paragraphs for each of the template's headings, by a pattern for it."""
    written = extras.text or Text(
        message.description(extras.patch),
        "TODO: say what changes.",
        "TODO: show how to try it, and what one sees before and after.",
    )
    problem, change, result = [written.problem], [written.change], [written.how_to_try]
    if reports := extras.patch.field("Bug"):
        problem += ["Reports:", _bullets(reports)]
    if earlier:
        change += [
            "This is the last commit. It builds on these, which can be merged first:",
            _bullets([message.subject(patch) for patch in earlier]),
        ]
    if command := extras.test_command:
        result += [
            "Its tests:",
            f"```sh\n{command}\n```",
            "TODO: run this, and paste pytest's summary with its time, and the commit.",
        ]
    else:
        result += ["TODO: add tests."]
    return {
        "Motivation|Purpose": problem,
        "Modifications|Changes": change,
        "Result|Test": result,
        "Details": _STATEMENTS,
    }


def _filled(template: str, sections: dict[str, list[str]]) -> str:
    """The template less its comments, with each section under its heading.

    One without a heading follows the section before it: upstream cuts off the end.
    """
    bare = re.sub(r"\n{3,}", "\n\n", re.sub(r"(?s)<!--.*?--> *", "", template))
    inserted: dict[int, list[str]] = {}
    at = 0
    for titles, paragraphs in sections.items():
        if heading := re.search(rf"(?m)^#+ +({titles}).*", bare):
            at = heading.end()
        inserted.setdefault(at, []).extend(paragraphs)
    parts, start = [], 0
    for at in sorted(inserted):
        parts += [bare[start:at], *inserted[at]]
        start = at
    return "\n\n".join(part.strip() for part in [*parts, bare[start:]] if part.strip())


def _bullets(items: list[str]) -> str:
    return "\n".join(f"- {item}" for item in items)
