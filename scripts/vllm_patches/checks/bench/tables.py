"""The docs' two tables of figures, which are also the only record of past runs."""

import re
from pathlib import Path
from typing import NamedTuple

from ...host import files, paths
from ...host.errors import Failure
from . import chart

HEADER = (
    "| Work | Against | Medians | Ratio (quartiles) | Goal | Suite | Version "
    "| Processor |\n|---|---|---|---|---|---|---|---|"
)
_TABLE = re.compile(re.escape(HEADER) + r"((?:\n\|.*)*)")


class Row(NamedTuple):
    work: str
    against: str
    medians: str
    ratio: str
    goal: str
    suite: str
    version: str
    processor: str

    @property
    def run(self) -> tuple[str, str]:
        """The suite and the release, whose rows are measured together."""
        return self.suite, self.version.partition("+")[0]

    def __str__(self) -> str:
        return f"| {' | '.join(self)} |"


def read() -> dict[Path, list[Row]]:
    """The rows of the main page, and of the one for the rest. Raises `Failure`."""
    found = {}
    for name in ("performance.md", "benchmarks.md"):
        text = files.read_typed(path := paths.ROOT / "docs" / name)
        try:
            _, table, _ = _TABLE.split(text)
            cells = (line.split("|")[1:-1] for line in table.split("\n")[1:])
            found[path] = [Row(*map(str.strip, each)) for each in cells]
        except (TypeError, ValueError):
            raise Failure(
                f"docs/{name} needs one table with these columns. Restore it.\n{HEADER}"
            ) from None
    return found


def record(measured: list[Row]) -> None:
    """Replace the rows of one suite on one release, each where it stands.

    A new row goes to the end of benchmarks.md. One that the suite has lost is deleted.
    """
    run, new = measured[0].run, {row.work: row for row in measured}
    main, rest = (pages := read()).values()
    for rows in (main, rest):
        replaced = (new.pop(row.work, None) if row.run == run else row for row in rows)
        rows[:] = filter(None, replaced)
    rest += new.values()
    for path, rows in pages.items():
        before, _, after = _TABLE.split(files.read_typed(path))
        table = "\n".join([HEADER, *map(str, rows)])
        files.write(path, f"{before}{table}{after}\n".encode())
    speeds = [
        (f"{row.run[1]}: {row.work} / {row.against}", row.ratio, row.goal)
        for row in main
        if row.goal.startswith("≥")
    ]
    files.write(paths.ROOT / "docs" / "performance.svg", chart.render(speeds).encode())
