"""The whole run: find the device, make the models, fill the table and print it."""

import json
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from vllm_patches.host import paths, process
from vllm_patches.host.errors import Failure, say

from . import jump_ratio, report, scratch, setups
from .column import Column
from .installation import Installation
from .models import Models
from .server import START_SECONDS, first_error, python
from .table import PLAIN, Row


def run(rows: list[Row], names: list[str], folder: Path) -> None:
    """Print the report. Raises `Failure` if a check has failed, or none could run."""
    start, prefix = time.monotonic(), time.strftime("accept-%m%d-%H%M%S")
    installed = _look(folder, prefix)
    if not installed.on_cpu:
        scratch.require_executable(folder)
    say(f"Checking vLLM {installed.version} on {installed.device}")
    models = Models(folder / "models")
    columns = [Column(name, installed, models, prefix) for name in names]
    for column in columns:
        if not setups.obstacle(installed, column.name):
            column.run([row.check for row in rows if column.name in row.columns])

    parts = [report.header(installed), report.engines(columns)]
    parts.append(report.table(rows, columns))
    failures = list(report.failures(rows, columns))
    plain = columns[0]
    if plain.name == PLAIN and plain.outcomes.get("jump_forward", "unasked") is None:
        say("Measuring jump_forward off and on")
        try:
            parts.append(report.jump_ratio(*jump_ratio.measure(plain)))
        except Exception as error:  # The table is printed whatever has gone wrong.
            failures.append(f"- The jumps' ratio: `{report.public(str(error))}`")
    outcomes = [each for column in columns for each in column.outcomes.values()]
    parts += ["\n".join(failures)] if failures else []
    parts.append(
        f"{outcomes.count(None)} of {len(outcomes)} checks passed, "
        f"in {time.monotonic() - start:.0f} s."
    )
    print("\n\n".join(parts), flush=True)
    if failures:
        raise Failure(f"Checks failed. See {paths.shown(paths.LOGS)}/{prefix}-*.log.")
    if not outcomes:
        raise Failure("No check can run here. Choose another column.")


def _look(folder: Path, prefix: str) -> Installation:
    """The installed vLLM. Raises `Failure` if its import fails, or finds no device."""
    found = folder / "installation.json"
    try:
        (log := process.log_file(f"{prefix}-import")).touch()
    except OSError as error:
        raise Failure(
            f"Cannot write logs: {error}. Set VLLM_PATCHES_CACHE to a folder for them."
        ) from None
    with (
        python(["-m", "acceptance.installation", str(found)], log) as child,
        suppress(subprocess.TimeoutExpired),
    ):
        child.wait(START_SECONDS)
    see = f"The log is {paths.shown(log)}."
    if not found.exists():
        raise Failure(f"This vLLM cannot be imported: {first_error(log)}\n{see}")
    installed = Installation(**json.loads(found.read_text()))
    if not installed.devices:
        raise Failure(
            f"vLLM {installed.version} finds no device of the kind that it was built "
            f"for. Run the checks where it serves; give a container the GPUs.\n{see}"
        )
    return installed
