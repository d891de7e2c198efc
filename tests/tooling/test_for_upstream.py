"""Our own series is ready for upstream. `make lint` asks this of nobody else's."""

import ast
import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from vllm_patches.checks import for_upstream_rules
from vllm_patches.host import git
from vllm_patches.series import for_upstream, needs, pin, sdist, series
from vllm_patches.series.apply import apply
from vllm_patches.staging import branch
from vllm_patches.tree import checkout

OURS = r"(?i)0\.3\.3|\+patched|vllm[-_]patches|for-upstream|cpu_portable|tests/engine/"
SMALL_FIXES = [
    "decode-unknown-ids",
    "vocab-limit",
    "checkpoint-vocab-size",
    "bad-words-after-space",
]


@pytest.fixture(scope="module", params=dict.fromkeys(["0.35.0", pin.versions()[-1]]))
def release(request):
    return pin.load(request.param)


@pytest.fixture(scope="module")
def applied(release):
    return apply(release, series.load(release))


@pytest.fixture(scope="module")
def needed(applied):
    return needs.of_series(applied)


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


def defined_names(code):
    """What a module defines at its top level, and in its classes."""
    top = ast.parse(code).body
    members = [n for each in top if isinstance(each, ast.ClassDef) for n in each.body]
    for node in top + members:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign):
            yield from (target.id for target in node.targets)


def used_names(code):
    """An import, or a line of `__all__`, is no use."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.Attribute):
            yield node.attr


@pytest.mark.parametrize("name", SMALL_FIXES)
def test_a_fix_is_small_and_brings_nothing_unused(name, applied, needed, tmp_path):
    (patch,) = [each for each in needed if each.name == f"{name}.patch"]
    chosen = needs.with_all_needed([patch], needed)
    alone = branch.alone(applied, chosen)
    git.output(tmp_path, "init", "--quiet")
    originals = [(p, f) for p, f in alone.originals.items() if p in alone.changes]
    base = checkout.root_commit(tmp_path, "refs/heads/base", "base", originals)
    head = checkout.commit_series(tmp_path, base, alone)
    assert 0 < branch.size(tmp_path, base, head) < branch.BUG_FIX_LIMIT

    code = {path: file.data for path, file in alone.changes.items()}
    added = [code[path] for each in chosen for path in each.adds]
    defined = {name for each in added for name in defined_names(each)}
    used = {name for each in code.values() for name in used_names(each)}
    assert {name for name in defined - used if not name.startswith("__")} == set()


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


def test_upstreams_ruff_settings_accept_it(release, applied, pending, tmp_path):
    """`make stage` checks each commit; this checks only their sum."""
    settings = sdist.read_remembered(release, ["pyproject.toml"])
    ours = settings | applied.changes
    for extras in pending:
        ours |= extras.files
    before = findings(tmp_path / "before", settings | applied.originals)
    assert findings(tmp_path / "after", ours) - before == {}
