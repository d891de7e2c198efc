"""`make bench SUITE=schemas`: a corpus of schemas, through `structured_outputs`.

Every corpus gets the tables of outcomes, also as tools, and the share of tokens that is
jumped. Timings, and the goal for that share, need `SAMPLE` distinct schemas that both
sides serve.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from statistics import quantiles

from ...host.errors import say
from ...series.pin import Release
from ..engine_env import install
from . import outcome_tables, outcomes, tool_schemas
from .corpus import read_corpus, run_on
from .figures import STOCK, Figure
from .outcomes import Judged

SAMPLE = 400
"""The schemas whose first token is timed. Four of them lie beyond the p99."""
JUMPED_SHARE = 0.2


def measure(
    release: Release, corpus: str, hardware: str
) -> tuple[list[Figure], list[str]]:
    """The timings, and the other goals that are missed. Raises for a wrong file.

    It prints the tables, and writes each schema's outcome to `dist/`.
    """
    entries = read_corpus(corpus)
    ours, stock = install(release), install(release, stock=True)
    say(f"Judging {len(entries):,} schemas here, then on the stock CPU build")
    reports = (run_on(python, "bench_schemas.py", entries) for python in (ours, stock))
    results = [outcomes.judged(*each) for each in zip(entries, *reports, strict=True)]
    outcome_tables.show(hardware, results, "schemas.jsonl")
    missed = outcomes.missed_goals(results) + tool_schemas.judge(ours, stock, entries)

    say("Counting the tokens that jump-forward would append")
    # Without those that hang or fail, as the other scripts have no guard against them.
    served = [each for each in results if each.patched.is_served]
    exact = [each.entry for each in served if each.patched.backend == "exact"]
    instances = run_on(ours, "bench_forced.py", exact)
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


def _masks(ours: Path, usable: list[Judged]) -> Iterator[Figure]:
    say("Computing masks for 256 sequences with `exact` and xgrammar in turn")
    entries = [each.entry for each in usable if each.patched.backend == "exact"]
    report = run_on(ours, "bench_masks.py", entries)
    for key, grammars in (("first_use", "new"), ("warm", "used")):
        work = f"A step's masks for 256 of a corpus's schemas, {grammars} grammars"
        yield Figure(work, "xgrammar", "s", "≤ 1", report[key])


def _first_tokens(ours: Path, stock: Path, usable: list[Judged]) -> Iterator[Figure]:
    say(f"Sending {SAMPLE} new schemas to the stock CPU build and ours in turn")
    sample = [usable[n * len(usable) // SAMPLE].entry["schema"] for n in range(SAMPLE)]
    pairs = run_on(ours, "bench_first_tokens.py", sample, str(stock))
    own, other = (
        quantiles(side, n=100, method="inclusive") for side in zip(*pairs, strict=True)
    )
    for rank, goal in ((50, "≤ 1.1"), (99, "≤ 0.25")):
        work = f"First token for a corpus's new schemas, p{rank}"
        yield Figure(work, STOCK, "s", goal, [(own[rank - 1], other[rank - 1])])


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
