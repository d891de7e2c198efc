"""The benchmark's own check of a constrained output. It needs `regex`, as vLLM does."""

import json
from pathlib import Path

import pytest


@pytest.mark.once
def test_only_the_start_of_an_instance_counts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts" / "inside")
    from bench_inputs import INSTANCE, SCHEMA, starts_an_instance

    for text in (json.dumps(INSTANCE), json.dumps(INSTANCE, indent=2)):
        assert all(starts_an_instance(text[: n + 1], SCHEMA) for n in range(len(text)))
    wrong = ['Sure: {"name"', '{"nome"', '{"name": 3', '{"name": "", "age": t']
    for text in ("", " \n\n", *wrong):
        assert not starts_an_instance(text, SCHEMA)
