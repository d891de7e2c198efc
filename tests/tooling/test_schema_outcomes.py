"""What `make bench SUITE=schemas` makes of both sides' verdicts."""

import json

import pytest

from vllm_patches.checks.bench import schemas
from vllm_patches.checks.bench.outcomes import judged, missed_goals
from vllm_patches.host import paths

REFUSED = {"fault": "refused", "cause": "no"}


def entry(valid, schema=None):
    return {"name": "a", "schema": schema, "tests": [{"valid": valid, "data": 1}]}


def report(verdict):
    return {"backend": "exact", "verdicts": [verdict]} if verdict else REFUSED


@pytest.mark.parametrize(
    ("valid", "ours", "stocks", "outcomes", "missed"),
    [
        (True, "undeclared", "blocked", ("passed", "passed"), None),
        (True, "typeless", "blocked", ("passed", "passed"), None),
        (True, "undeclared", "allowed", ("blocked", "passed"), "only on stock"),
        (True, "undeclared", None, ("blocked", "refused"), None),
        (True, "blocked", "blocked", ("blocked", "blocked"), None),
        (True, "allowed", "blocked", ("passed", "blocked"), None),
        (True, None, "allowed", ("refused", "passed"), "only on stock"),
        (False, "blocked", "allowed", ("passed", "widened"), None),
        (False, "allowed", "allowed", ("widened", "widened"), "invalid instance"),
    ],
)
def test_outcomes_and_goals(valid, ours, stocks, outcomes, missed):
    result = judged(entry(valid), report(ours), report(stocks))
    assert (result.patched.name, result.stock.name) == outcomes
    assert [missed in goal for goal in missed_goals([result])] == [True] * bool(missed)


@pytest.mark.parametrize("count", [schemas.SAMPLE - 1, 2 * schemas.SAMPLE])
def test_only_a_large_corpus_is_timed(count, tmp_path, monkeypatch):
    def run(python, script, data, *args):
        return {
            "bench_schemas.py": lambda: [report("allowed")] * count,
            "bench_forced.py": lambda: [few_jumps] * count,
            "bench_masks.py": lambda: {"first_use": [[2, 1]], "warm": [[1, 2]]},
            "bench_first_tokens.py": lambda: [[1, 1 + n // 700 * 9] for n in data],
        }[script]()

    few_jumps = {"tokens": 10, "jumped": 1, "jumps": 1, "other_tokenization": 0}
    monkeypatch.setattr(schemas, "_run", run)
    monkeypatch.setattr(schemas, "install", lambda release, stock=False: tmp_path)
    monkeypatch.setattr(paths, "DIST", tmp_path)
    corpus = tmp_path / "corpus.jsonl"
    corpus.write_text("\n".join(json.dumps(entry(True, n)) for n in range(count)))

    figures, missed = schemas.measure(None, str(corpus), "")
    if count < schemas.SAMPLE:
        assert (figures, missed) == ([], [])
    else:
        assert missed == ["20% of the tokens jumped"]
        assert [figure.met for figure in figures] == [False, True, True, True]
        assert [figure.pairs for figure in figures[2:]] == [[(1, 1)], [(1, 10)]]
