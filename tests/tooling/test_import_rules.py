"""Who may import what in the wheel, on the real series."""

import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from vllm_patches.checks import import_rules
from vllm_patches.host import paths
from vllm_patches.series import pin, series
from vllm_patches.series.apply import apply
from vllm_patches.series.sdist import File


@pytest.fixture(autouse=True)
def this_environment(monkeypatch):
    monkeypatch.setattr(import_rules.venvs, "dev", lambda: Path(sys.executable))


@cache
def applied(version):
    release = pin.load(version)
    return apply(release, series.load(release))


def report_with(lines):
    """The report on the default series, with one more line atop each of these files."""
    real = applied(paths.DEFAULT_RELEASE)
    changes = {
        path: File(f"def late(): {line}\n".encode() + real.changes[path].data)
        for path, line in lines.items()
    }
    steps = [*real.steps, (real.steps[-1][0], changes)]
    return " ".join(import_rules.report(replace(real, steps=steps)).split())


@pytest.mark.parametrize("version", pin.versions())
def test_the_series_keeps_them(version):
    assert import_rules.report(applied(version)) == ""


def test_each_wrong_import_is_named():
    report = report_with(
        {
            "vllm/constraints/errors.py": "from ..logits_specs import spec",
            "vllm/vocab/limit.py": "import vllm.containment",
            "vllm/compat.py": "from vllm.limits import settings",
            "vllm/grammars/memos.py": "import torch.nn; from vllm import LLM",
            "vllm/grammars/dialects.py": "from vllm.upstreams.module import name",
            "vllm/grammars/constraint.py": "from . import name",
            "vllm/grammars/schema/arrays.py": "from . import grammar",
            "vllm/sampling_params.py": "from .vocab.limit import name",
            "vllm/v1/engine/core.py": "from vllm.constraints.v1 import options",
            "vllm/v1/request.py": "import vllm.logits_specs",
        }
    )
    for finding in (
        "0 kept, 5 broken",
        "vllm.constraints.errors -> vllm.logits_specs.spec (l.1)",
        "vllm.vocab.limit -> vllm.containment (l.1)",
        "vllm.compat -> vllm.limits.settings (l.1)",
        "vllm.grammars.memos -> torch (l.1)",
        "vllm.grammars.memos -> vllm (l.1)",
        "vllm.grammars.dialects -> vllm.upstreams.module (l.1)",
        "vllm.grammars.constraint -> vllm.grammars (l.1)",
        "No cycles are allowed in vllm.grammars.schema.",
        "hooks.vllm.sampling_params -> vllm.vocab.limit (l.1)",
        "hooks.vllm.v1.engine.core -> vllm.constraints.v1.options (l.1)",
        "hooks.vllm.v1.request -> vllm.logits_specs (l.1)",
    ):
        assert finding in report


def test_a_chain_through_upstream_does_not_count():
    assert not report_with(
        {
            "vllm/limits/settings.py": "import vllm.v1.engine.core",
            "vllm/v1/engine/core.py": "from vllm.constraints.v1 import config",
        }
    )
