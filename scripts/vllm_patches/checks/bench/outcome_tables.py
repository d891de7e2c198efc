"""Prints a corpus's outcomes on both sides, and keeps each schema's in a file."""

import json
from collections import Counter

from ...host import files, paths
from ...host.errors import say
from . import outcomes
from .figures import STOCK
from .outcomes import Judged, Outcome


def show(title: str, results: list[Judged], file_name: str) -> None:
    """Print the table under this title, and write the file to `dist/`."""
    print(title, "", *_table(results), "", _remarks(results), sep="\n", flush=True)
    _write_details(results, file_name)


def _table(results: list[Judged]) -> list[str]:
    titles = ["", *outcomes.TITLES.values()]
    rows = [
        titles,
        ["---"] * len(titles),
        ["Patched", *_cells([each.patched for each in results])],
        [STOCK, *_cells([each.stock for each in results])],
    ]
    return [f"| {' | '.join(row)} |" for row in rows]


def _cells(side: list[Outcome]) -> list[str]:
    counts = Counter(outcome.name for outcome in side)
    cells = [f"{counts[name]:,}" for name in outcomes.TITLES]
    cells[0] += f" ({counts['passed'] / len(side):.1%})"
    return cells


def _remarks(results: list[Judged]) -> str:
    passed = Counter(r.patched.backend for r in results if r.patched.name == "passed")
    exact, left_out = passed["exact"], [v for r in results for v in r.left_out.values()]
    return (
        f"Schemas that pass on `exact`: {exact:,} ({exact / len(results):.1%}); "
        f"through a fallback: {passed.total() - exact:,}; only on stock: "
        f"{len(outcomes.only_on_stock(results)):,}. Valid instances left out on both "
        f"sides: {len(left_out):,}, in {sum(bool(r.left_out) for r in results):,} "
        f"schemas; of them with no object or array at a typeless place: "
        f"{left_out.count('typeless'):,}."
    )


def _write_details(results: list[Judged], file_name: str) -> None:
    lines = (
        {
            "name": each.entry.get("name"),
            "patched": each.patched._asdict(),
            "stock": each.stock._asdict(),
            "left_out": each.left_out,
        }
        for each in results
    )
    text = "".join(json.dumps(line) + "\n" for line in lines)
    files.write(paths.DIST / file_name, text.encode())
    say(f"Each schema's outcome is in dist/{file_name}.")
