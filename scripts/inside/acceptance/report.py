"""The results as Markdown."""

import platform
import re
from collections import defaultdict
from collections.abc import Iterator

from . import setups
from .column import Column
from .installation import Installation
from .jump_ratio import Cost
from .table import COLUMNS, Row


def header(installed: Installation) -> str:
    count = f"{installed.devices} × " * (installed.devices > 1)
    return (
        f"### vLLM {installed.version} on {count}{installed.device}\n\n"
        f"Platform {installed.platform}, PyTorch {installed.torch}, "
        f"Python {platform.python_version()}."
    )


def engines(columns: list[Column]) -> str:
    """A line for each column: what its server really ran, or why none did."""
    return "\n".join(f"- {COLUMNS[each.name]}: {_engine(each)}" for each in columns)


def _engine(column: Column) -> str:
    if obstacle := setups.obstacle(column.installed, column.name):
        return f"not here. {obstacle}"
    if not column.ranks:
        return "no server ran."
    first, graphs = column.ranks[0], min(rank["graphs"] for rank in column.ranks)
    facts = [first["runner"], first["dtype"]]
    if "TRITON_INTERPRET" in setups.variables(column.installed, column.name):
        facts[0] += " in Triton's interpreter"
    facts += ["async scheduling"] * first["is_async"]
    return f"{', '.join(facts)}, {graphs or 'no'} CUDA graphs captured."


def table(rows: list[Row], columns: list[Column]) -> str:
    lines = [["Feature", *(COLUMNS[column.name] for column in columns)]]
    lines += [["---"] * len(lines[0])]
    lines += [[row.feature, *(_cell(row, each) for each in columns)] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(row: Row, column: Column) -> str:
    if column.name not in row.columns:
        return "n/a"
    if row.check not in column.outcomes:
        return "not here"
    return "**FAIL**" if column.outcomes[row.check] else "pass"


def failures(rows: list[Row], columns: list[Column]) -> Iterator[str]:
    """A line for each cause of a row's failures, with the logs that show it."""
    for row in rows:
        logs = defaultdict(list)
        for column in columns:
            if failed := column.outcomes.get(row.check):
                logs[public(failed.cause)].append(failed.log.name)
        for cause, names in logs.items():
            yield f"- {row.check}: `{cause}` ({', '.join(names)})"


def jump_ratio(off: Cost, on: Cost) -> str:
    return (
        f"Six short fields took {off.steps:.0f} steps and {off.seconds * 1000:.0f} ms "
        f"with `jump_forward` off, and {on.steps:.0f} steps and "
        f"{on.seconds * 1000:.0f} ms with it on: "
        f"ratios of **{off.steps / on.steps:.1f}** in steps and "
        f"**{off.seconds / on.seconds:.1f}** in time. A tiny model's ratios are not a "
        "large one's: its steps are cheap, and its tokenizer spells keys out."
    )


def public(cause: str) -> str:
    """The cause as one short line of printable text, with no folder's name in it."""
    cause = re.sub(r"(?<![\w<])/(?!v1/)(?:[^/\s'\"]+/)+", "…/", cause)
    cause = "".join(c if c.isprintable() and c != "`" else " " for c in cause)
    cause = " ".join(cause.split())
    return cause if len(cause) <= 240 else f"{cause[:240]}…"
