"""`make bench SUITE=schemas`: a corpus of schemas, through `structured_outputs`.

Every corpus gets the table of outcomes and the share of tokens that is jumped. Timings,
and the goal for that share, need `SAMPLE` distinct schemas that both sides serve.
"""

import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import quantiles
from typing import Any

from ...host import files, paths
from ...host.errors import say
from ...series.pin import Release
from ..engine_env import install, run_script
from . import outcomes
from .corpus import read_corpus
from .figures import STOCK, Figure
from .outcomes import Judged, Outcome
from .servers import ONE_THREAD

SAMPLE = 400
"""The schemas whose first token is timed. Four of them lie beyond the p99."""
JUMPED_SHARE = 0.2


def measure(
    release: Release, corpus: str, hardware: str
) -> tuple[list[Figure], list[str]]:
    """The timings, and the other goals that are missed. Raises for a wrong file.

    It prints the table, and writes each schema's outcome to `dist/`.
    """
    entries = read_corpus(corpus)
    ours, stock = install(release), install(release, stock=True)
    say(f"Judging {len(entries):,} schemas here, then on the stock CPU build")
    reports = (_run(python, "bench_schemas.py", entries) for python in (ours, stock))
    results = [outcomes.judged(*each) for each in zip(entries, *reports, strict=True)]
    print(hardware, "", *_table(results), "", _remarks(results), sep="\n", flush=True)
    _write_details(results)
    missed = outcomes.missed_goals(results)

    say("Counting the tokens that jump-forward would append")
    # Without those that hang or fail, as the other scripts have no guard against them.
    served = [each for each in results if each.patched.is_served]
    exact = [each.entry for each in served if each.patched.backend == "exact"]
    instances = _run(ours, "bench_forced.py", exact)
    print(_forced_shares(instances), flush=True)

    on_both = [each for each in served if each.stock.is_served]
    distinct = {json.dumps(each.entry["schema"]): each for each in on_both}
    if len(distinct) < SAMPLE:
        say(f"Nothing is timed, as both sides serve fewer than {SAMPLE} schemas.")
        return [], missed
    if _total(instances, "jumped") < JUMPED_SHARE * _total(instances, "tokens"):
        missed.append(f"{JUMPED_SHARE:.0%} of the tokens jumped")
    usable = list(distinct.values())
    return [*_masks(ours, usable), *_first_tokens(ours, stock, usable)], missed


def _run(python: Path, script: str, data: Any, *args: str) -> Any:
    """The report of a script whose last argument is a JSON file of the data."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "corpus.json")).write_text(json.dumps(data))
        return run_script(python, script, *args, str(path), **ONE_THREAD)


def _masks(ours: Path, usable: list[Judged]) -> Iterator[Figure]:
    say("Computing masks for 256 sequences with `exact` and xgrammar in turn")
    entries = [each.entry for each in usable if each.patched.backend == "exact"]
    report = _run(ours, "bench_masks.py", entries)
    for key, grammars in (("first_use", "new"), ("warm", "used")):
        work = f"A step's masks for 256 of a corpus's schemas, {grammars} grammars"
        yield Figure(work, "xgrammar", "s", "≤ 1", report[key])


def _first_tokens(ours: Path, stock: Path, usable: list[Judged]) -> Iterator[Figure]:
    say(f"Sending {SAMPLE} new schemas to the stock CPU build and ours in turn")
    sample = [usable[n * len(usable) // SAMPLE].entry["schema"] for n in range(SAMPLE)]
    pairs = _run(ours, "bench_first_tokens.py", sample, str(stock))
    own, other = (
        quantiles(side, n=100, method="inclusive") for side in zip(*pairs, strict=True)
    )
    for rank, goal in ((50, "≤ 1.1"), (99, "≤ 0.25")):
        work = f"First token for a corpus's new schemas, p{rank}"
        yield Figure(work, STOCK, "s", goal, [(own[rank - 1], other[rank - 1])])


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


def _write_details(results: list[Judged]) -> None:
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
    files.write(paths.DIST / "schemas.jsonl", text.encode())
    say("Each schema's outcome is in dist/schemas.jsonl.")


def _total(instances: list[dict[str, int]], key: str) -> int:
    return sum(each[key] for each in instances)


def _forced_shares(instances: list[dict[str, int]]) -> str:
    """A paragraph on what `bench_forced.py` has counted. Empty without instances."""
    if len(instances) < 2:
        return ""
    tokens, jumped, jumps, others = (
        _total(instances, key)
        for key in ("tokens", "jumped", "jumps", "other_tokenization")
    )
    deciles = quantiles((each["jumped"] / each["tokens"] for each in instances), n=10)
    return (
        f"\nJump-forward appends {jumped / tokens:.1%} of the {tokens:,} tokens of "
        f"{len(instances):,} valid instances: {deciles[4]:.1%} of the median one, and "
        f"{deciles[8]:.1%} at the ninth decile. Of {jumps:,} jumps, {others:,} differ "
        "from the whole text's tokenization."
    )
