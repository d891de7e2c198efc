"""How `make bench` judges figures, and writes them into the docs. No engine runs."""

import shutil
from codecs import BOM_UTF8
from xml.etree import ElementTree

import pytest

from vllm_patches.checks import bench
from vllm_patches.checks.bench import tables
from vllm_patches.checks.bench.figures import Figure
from vllm_patches.host import paths
from vllm_patches.host.errors import Failure
from vllm_patches.series import pin

WRITTEN = ("performance.md", "benchmarks.md", "performance.svg")


@pytest.fixture
def docs(tmp_path, monkeypatch):
    """A copy of the real pages, which the command then works on."""
    shutil.copytree(paths.ROOT / "docs", tmp_path / "docs")
    monkeypatch.setattr(paths, "ROOT", tmp_path)
    return tmp_path / "docs"


@pytest.fixture
def run(docs, monkeypatch):
    """Runs a suite that finds the given figures. `run.calls` counts its runs."""
    monkeypatch.setattr(bench.whole, "applied", lambda release: None)
    monkeypatch.setattr(bench.build_version, "of", lambda r, _: f"{r.version}+new")

    def run(suite, release, *figures, device="cpu"):
        def measure(release, **_):
            run.calls += 1
            return figures

        monkeypatch.setattr(getattr(bench, suite), "measure", measure)
        bench.bench([pin.load(release)], suite, device, "")

    run.calls = 0
    return run


def speed(work, *ratios):
    return Figure(work, "Stock", "tokens/s", "≥ 0.99", [(r, 1.0) for r in ratios])


def written(docs):
    return [(docs / name).read_bytes() for name in WRITTEN]


@pytest.mark.parametrize(
    ("unit", "goal", "ratio", "verdict"),
    [
        ("tokens/s", "≥ 1", "**0.500**", "≥ 1, **missed**"),
        ("s", "≥ 2", "**2.000**", "≥ 2"),
        ("s", "≤ 0.5", "**0.500**", "≤ 0.5"),
        ("s", "≤ 0.4", "**0.500**", "≤ 0.4, **missed**"),
    ],
)
def test_a_ratio_is_the_way_round_of_its_goal(unit, goal, ratio, verdict):
    cells = Figure("A", "B", unit, goal, [(1.0, 2.0)]).cells()
    assert cells == ("A", "B", f"1.00 and 2.00 {unit}", ratio, verdict)


def test_a_narrow_miss_is_not_measured_again_and_is_written(run, docs):
    with pytest.raises(Failure, match=r"Missed: Narrow \(0.35.0\)"):
        run("engines", "0.35.0", speed("Narrow", 0.97, 0.98, 0.98, 1.0, 1.01))
    assert run.calls == 1
    row = "**0.980** (0.980–1.000) | ≥ 0.99, **missed** | engines | 0.35.0+new |"
    assert row in (docs / "benchmarks.md").read_text()


def test_a_run_replaces_only_its_own_rows_where_they_stand(run, docs):
    def others():
        own = ("engines", "0.35.0")
        return [[r for r in rows if r.run != own] for rows in tables.read().values()]

    before, (main, _) = others(), tables.read().values()
    assert main[0].run == ("engines", "0.35.0")
    run("engines", "0.35.0", speed("New", 2.0), speed(main[0].work, 1234.0))

    assert others() == before
    new_main, new_rest = tables.read().values()
    assert [r for r in new_main + new_rest if r.run == main[0].run] == [
        new_main[0],
        new_rest[-1],
    ]
    assert (new_main[0].work, new_main[0].ratio) == (main[0].work, "**1,234**")
    assert (new_rest[-1].work, new_rest[-1].version) == ("New", "0.35.0+new")
    assert new_rest[-1].processor.endswith(" cores")
    assert "1234" in ElementTree.parse(docs / "performance.svg").getroot().itertext()


@pytest.mark.parametrize(("release", "device"), [("0.3.3", "cpu"), ("0.35.0", "cuda")])
def test_another_release_or_device_gets_rows_of_its_own(run, release, device):
    def on_the_cpu():
        rows = [row for rows in tables.read().values() for row in rows]
        return [row for row in rows if row.run == ("steps", "0.35.0")]

    before = on_the_cpu()
    run("steps", release, speed(before[0].work, 1.0), device=device)
    assert on_the_cpu() == before
    _, rest = tables.read().values()
    assert (before[0].work, f"{release}+new") in [(r.work, r.version) for r in rest]


@pytest.mark.parametrize("windows", [False, True])
def test_the_docs_are_as_the_command_writes_them(docs, windows):
    before = written(docs)
    main, rest = tables.read().values()
    assert len(main) == 12
    assert len({(row.run, row.work) for row in main + rest}) == len(main + rest)
    if windows:
        (docs / WRITTEN[0]).write_bytes(BOM_UTF8 + before[0].replace(b"\n", b"\r\n"))
    (docs / "performance.svg").unlink()
    tables.record([row for row in main + rest if row.run == main[0].run])
    assert written(docs) == before


@pytest.mark.parametrize("lost", ["| Goal ", "| steps "])
def test_a_broken_table_stops_the_run_before_it_measures(run, docs, lost):
    page = docs / "benchmarks.md"
    page.write_text(page.read_text().replace(lost, "", 1))
    before = written(docs)
    with pytest.raises(Failure, match="docs/benchmarks.md needs one table"):
        run("engines", "0.35.0", speed("New", 1.0))
    assert (run.calls, written(docs)) == (0, before)


def test_a_suite_that_a_release_lacks(run):
    with pytest.raises(Failure, match="nothing for that release"):
        run("jumps", "0.3.3")


def test_a_corpus_as_tools_times_nothing(run, docs, tmp_path, monkeypatch):
    (corpus := tmp_path / "a.jsonl").write_text('{"schema": {}, "tests": []}')
    monkeypatch.setattr(bench, "install", lambda release, stock=False: stock)
    monkeypatch.setattr(bench.tool_schemas, "judge", lambda *given: [str(given[:2])])
    run("tools", "0.35.0", speed("New", 1.0))
    with pytest.raises(Failure, match=r"Missed: \(False, True\)"):
        bench.bench([pin.load("0.35.0")], "tools", "cpu", str(corpus))
    assert run.calls == 1


def test_without_a_release_only_engines_runs_on_more_than_the_default(run, monkeypatch):
    measured = []

    def measure(release):
        measured.append(release.version)
        return [speed("Work", 1.0)]

    versions = ["0.34.0", paths.DEFAULT_RELEASE, "0.36.0"]
    releases = [pin.load(version) for version in versions]
    for suite, expected in (("jumps", versions[1:2]), ("engines", versions[::-1])):
        measured.clear()
        monkeypatch.setattr(getattr(bench, suite), "measure", measure)
        bench.bench(releases, suite, "cpu", "")
        assert measured == expected
