"""`make bench SUITE=schemas`: how many schemas of a corpus are enforced exactly."""

import gzip
import json
import tempfile
import zlib
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import quantiles
from typing import Any

from ...host import files, paths
from ...host.errors import Failure, say
from ...series.pin import Release
from ..engine_env import install, run_script
from .figures import STOCK

_FORM = '{"name": ..., "schema": ..., "tests": [{"valid": true, "data": ...}]}'
_OUTCOMES = {
    "passed": "Pass",
    "refused": "Refused",
    "blocked": "Blocks a valid instance",
    "widened": "Admits an invalid instance",
    "failed": "Fails midway",
}


def measure(release: Release, corpus: str, hardware: str) -> None:
    """Print the table, and write each schema's outcome to `dist/`.

    Raises `Failure` if the file is wrong, or if a goal is missed.
    """
    entries = read_corpus(corpus)
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder, "corpus.json")
        plain.write_text(json.dumps(entries))
        for side, is_stock in (("Patched", False), (STOCK, True)):
            python = install(release, stock=is_stock)
            say(f"{side}: judging {len(entries):,} schemas")
            results[side] = run_script(python, "bench_schemas.py", str(plain))
        say("Counting the tokens that jump-forward would append")
        # Without those that hang or fail, as that script has no guard against them.
        served = zip(entries, results["Patched"], strict=True)
        kept = [each for each, own in served if own["outcome"] in ("passed", "blocked")]
        plain.write_text(json.dumps(kept))
        shares = run_script(install(release), "bench_forced.py", str(plain))

    titles = ["", *_OUTCOMES.values(), "First mask, p50 and p99"]
    rows = [titles, ["---"] * len(titles), *(_row(*each) for each in results.items())]
    print(hardware, "", *(f"| {' | '.join(row)} |" for row in rows), sep="\n")
    print(_forced_shares(shares), flush=True)
    details = (
        json.dumps({"name": entry.get("name"), "patched": ours, "stock": theirs}) + "\n"
        for entry, ours, theirs in zip(entries, *results.values(), strict=True)
    )
    files.write(paths.DIST / "schemas.jsonl", "".join(details).encode())
    say("Each schema's outcome is in dist/schemas.jsonl.")

    ours = results["Patched"]
    if any(result["outcome"] in ("widened", "failed") for result in ours):
        raise Failure("A schema admits an invalid instance, or fails midway.")
    if _percentile(ours, 99) >= 0.1:
        raise Failure("Missed: a first mask in 100 ms at p99. Profile the slowest.")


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


def _entry(line: str, where: str) -> dict[str, Any]:
    with suppress(ValueError, TypeError, KeyError):
        entry = json.loads(line)
        sound = (type(t["valid"]) is bool and "data" in t for t in entry["tests"])
        if "schema" in entry and type(entry["tests"]) is list and all(sound):
            return entry
    raise Failure(f"{where}: it must be like {_FORM}.")


def _row(side: str, results: list[dict[str, Any]]) -> list[str]:
    counts = Counter(result["outcome"] for result in results)
    cells = [f"{counts[outcome]:,}" for outcome in _OUTCOMES]
    cells[0] += f" ({counts['passed'] / len(results):.1%})"
    middle, high = (_percentile(results, rank) * 1000 for rank in (50, 99))
    return [side, *cells, f"{middle:,.0f} and {high:,.0f} ms"]


def _forced_shares(instances: list[dict[str, int]]) -> str:
    """A paragraph on what `bench_forced.py` has counted. Empty without instances."""
    if len(instances) < 2:
        return ""
    tokens, jumped, jumps, others = (
        sum(each[key] for each in instances)
        for key in ("tokens", "jumped", "jumps", "other_tokenization")
    )
    deciles = quantiles((each["jumped"] / each["tokens"] for each in instances), n=10)
    return (
        f"\nJump-forward appends {jumped / tokens:.1%} of the {tokens:,} tokens of "
        f"{len(instances):,} valid instances: {deciles[4]:.1%} of the median one, and "
        f"{deciles[8]:.1%} at the ninth decile. Of {jumps:,} jumps, {others:,} differ "
        "from the whole text's tokenization."
    )


def _percentile(results: list[dict[str, Any]], rank: int) -> float:
    """Of the seconds to a first mask, over the schemas that compile. 0 if none does."""
    times = sorted(result["seconds"] for result in results if "seconds" in result)
    return float(times[(len(times) - 1) * rank // 100]) if times else 0.0
