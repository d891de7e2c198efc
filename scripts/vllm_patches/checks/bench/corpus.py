"""The file of schemas and instances that `make bench SUITE=schemas` takes."""

import gzip
import json
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...host.errors import Failure
from ..engine_env import run_script
from .servers import ONE_THREAD

_FORM = '{"name": ..., "schema": ..., "tests": [{"valid": true, "data": ...}]}'


def read_corpus(name: str) -> list[dict[str, Any]]:
    """The entries of a JSON Lines file, or of a `.gz` of one. Raises `Failure`."""
    if not name:
        raise Failure(f"SUITE=schemas needs CORPUS=file, with lines like {_FORM}.")
    path = Path(name).expanduser()
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if path.suffix == ".gz" else data
        text = data.decode("utf-8-sig")
    except (OSError, EOFError, UnicodeDecodeError, zlib.error) as e:
        raise Failure(
            f"Cannot read {name}: {e}. CORPUS takes UTF-8 text, or a .gz."
        ) from e
    lines = enumerate(text.split("\n"), 1)
    entries = [_entry(line, f"{name}, line {n}") for n, line in lines if line.strip()]
    if not entries:
        raise Failure(f"{name} is empty. Give it lines like {_FORM}.")
    return entries


def run_on(python: Path, script: str, data: Any, *args: str) -> Any:
    """The report of a script whose last argument is a JSON file of the data."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "corpus.json")).write_text(json.dumps(data))
        return run_script(python, script, *args, str(path), **ONE_THREAD)


def _entry(line: str, where: str) -> dict[str, Any]:
    with suppress(ValueError, TypeError, KeyError):
        entry = json.loads(line)
        sound = (type(t["valid"]) is bool and "data" in t for t in entry["tests"])
        if "schema" in entry and type(entry["tests"]) is list and all(sound):
            return entry
    raise Failure(f"{where}: it must be like {_FORM}.")
