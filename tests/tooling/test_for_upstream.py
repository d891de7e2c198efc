"""Our own series is ready for upstream. `make lint` asks this of nobody else's."""

import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from vllm_patches.checks import for_upstream_rules
from vllm_patches.series import for_upstream, pin, sdist, series
from vllm_patches.series.apply import apply

OURS = r"(?i)0\.3\.3|\+patched|vllm[-_]patches|for-upstream|cpu_portable|tests/engine/"


@pytest.fixture(scope="module")
def release():
    return pin.load("0.35.0")


@pytest.fixture(scope="module")
def pending(release):
    return [
        for_upstream.load(release, patch)
        for patch in series.load(release)
        if patch.field("Upstream-Status") == ["Pending"]
    ]


def test_each_pending_patch_has_its_tests_docs_and_text(pending):
    assert pending and [gap for extras in pending for gap in extras.gaps] == []
    assert list(for_upstream_rules.unused()) == []


def test_nothing_of_it_names_this_project(pending):
    found = [
        (str(path), name)
        for extras in pending
        for path in [extras.folder / for_upstream.TEXT_FILE]
        + [extras.folder / path for path in extras.files]
        for name in re.findall(OURS, path.read_text())
    ]
    assert found == []


def findings(folder, files):
    """What ruff says of these files, among which are upstream's settings."""
    sdist.place({path: file for path, file in files.items() if file}, folder)
    ruff = Path(sys.executable).with_name("ruff")
    options = ["--no-cache", "--output-format=json"]
    # ruff would tell the packages apart by files that are not here.
    options += ["--config=lint.isort.known-first-party=['tests', 'vllm']"]
    found = Counter()
    for command in (["check", "--ignore=INP"], ["format", "--check"]):
        done = subprocess.run(
            [ruff, *command, *options], cwd=folder, capture_output=True
        )
        assert done.returncode in (0, 1), done.stderr
        for each in json.loads(done.stdout):
            found[str(Path(each["filename"]).relative_to(folder)), each["code"]] += 1
    return found


def test_upstreams_ruff_settings_accept_it(release, pending, tmp_path):
    """`make stage` checks each commit; this checks only their sum."""
    applied = apply(release, series.load(release))
    settings = sdist.read_remembered(release, ["pyproject.toml"])
    ours = settings | applied.changes
    for extras in pending:
        ours |= extras.files
    before = findings(tmp_path / "before", settings | applied.originals)
    assert findings(tmp_path / "after", ours) - before == {}
