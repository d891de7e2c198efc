"""What `make bench SUITE=schemas` makes of both sides' verdicts."""

import json

import pytest

from vllm_patches.checks.bench import schemas, tool_schemas
from vllm_patches.checks.bench.outcomes import judged, missed_goals
from vllm_patches.host import paths

REFUSED = {"fault": "refused", "cause": "no"}
OBJECT = {"type": "object"}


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
        (False, "coerced", "allowed", ("passed", "widened"), None),
        (True, "garbled", "blocked", ("widened", "blocked"), "invalid instance"),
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
    monkeypatch.setattr(schemas, "run_on", run)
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


def judged_as_tools(monkeypatch, tmp_path, entries, num_blocked):
    """The missed goals, and the entries that were judged, by parser."""
    seen = {}

    def run(python, script, data, parser):
        seen[parser] = data
        allowed = [report("allowed")] * (len(data) - num_blocked)
        return [report("blocked")] * num_blocked + allowed

    monkeypatch.setattr(tool_schemas, "run_on", run)
    monkeypatch.setattr(paths, "DIST", tmp_path)
    return tool_schemas.judge(tmp_path, tmp_path, entries), seen


def as_tool(schema):
    return {"name": "a", "schema": schema, "tests": [{"valid": True, "data": {}}]}


def test_only_objects_are_judged_as_tools(tmp_path, monkeypatch):
    recursive = {"$ref": "#/$defs/A", "$defs": {"A": OBJECT}}
    given = [OBJECT, True, {"type": "array", "$defs": {"A": OBJECT}}, recursive]
    entries = list(map(as_tool, given))
    entries[0]["tests"].append({"valid": False, "data": 1})
    missed, seen = judged_as_tools(monkeypatch, tmp_path, entries, 0)
    assert missed == []
    wanted = [as_tool(OBJECT), as_tool(recursive)]
    assert seen == {"hermes": wanted, "qwen3_coder": wanted}


@pytest.mark.parametrize(
    ("count", "num_blocked", "parsers"),
    [(26, 1, ["hermes", "qwen3_coder"]), (500, 10, []), (500, 11, ["hermes"])],
)
def test_the_share_of_exact_tools(count, num_blocked, parsers, tmp_path, monkeypatch):
    entries = [as_tool(OBJECT)] * count
    missed, _ = judged_as_tools(monkeypatch, tmp_path, entries, num_blocked)
    assert [goal.split()[1] for goal in missed] == parsers
