"""`make refresh`, after an update of ours."""

import re

import pytest

from team import diff
from toy import NUMBERED, edit, line_hunk, verdicts

HEADER = "Origin: our ticket 7\n\nWhy we need it.\n---\nA note.\n\n"
MINE = edit("vllm/engine.py", line_hunk(20).replace("'patched'", "'mine'"))
ON_MINE = (
    MINE.replace("-line_20 = 20\n+line_20", " line_20")
    .replace(" line_21 = 21\n", "-line_21 = 21\n+line_21 = 'too'\n")
    .replace(",7", ",8")
    + " line_24 = 24\n"
)


@pytest.fixture(autouse=True)
def patches(team):
    team.add_patch("mine.patch", HEADER + MINE)
    team.add_patch("on-mine.patch", ON_MINE)


def update(checkout, old, new):
    """We change engine.py in a new patch."""
    checkout.make("tree")
    engine = (checkout.tree / "vllm/engine.py").read_text()
    checkout.commit("Update", {"vllm/engine.py": engine.replace(old, new, 1)})
    checkout.make("export")


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("line_1 = 1\n", "shift = 0\nline_1 = 1\n", "clean"),
        ("line_18 = 18\n", "line_18 = 'ours'\nmore = 1\n", "merged"),
    ],
)
def test_an_update_that_merges(team, checkout, old, new, verdict):
    assert "nothing to merge" in team.make("refresh")
    update(checkout, old, new)
    for target in ("wheel", "tree", "lint"):
        assert "Run `make refresh`" in team.refuses(target)
    assert "| acme/mine.patch " in team.make("status")
    assert verdicts(team.make("refresh")) == {"mine": verdict, "on-mine": verdict}
    assert team.read("0.35.0/mine.patch").startswith(HEADER)
    engine = team.built()["vllm/engine.py"]
    assert new in engine and "line_20 = 'mine'\nline_21 = 'too'\n" in engine
    assert "nothing to merge" in team.make("refresh")


class TestConflict:
    @pytest.fixture(autouse=True)
    def output(self, team, checkout, patches):
        update(checkout, "line_20 = 20", "line_20 = 'ours'")
        return team.fails("refresh")

    def test_going_on(self, team, checkout, output):
        assert verdicts(output)["mine"] == "conflict vllm/engine.py"
        marked = (checkout.tree / "vllm/engine.py").read_text()
        base = "||||||| base\nline_20 = 20\n"
        assert f"line_20 = 'ours'\n{base}=======\nline_20 = 'mine'\n" in marked
        assert "in a rebase" in team.refuses("refresh")
        checkout.write(
            "vllm/vllm/engine.py",
            re.sub("(?s)<<<<<<<.*=======\n|>>>>>>>[^\n]*\n", "", marked),
        )
        checkout.git("add", "-u")
        checkout.git("rebase", "--continue")
        team.make("export")
        assert "line_20 = 'mine'\nline_21 = 'too'\n" in team.built()["vllm/engine.py"]

    def test_giving_up_loses_no_patch(self, team, checkout):
        checkout.git("rebase", "--abort")
        assert "given up" in team.refuses("export")
        assert "conflict" in team.fails("refresh")


def test_a_patch_that_we_now_have_is_dropped_only_by_the_team(team, checkout):
    update(checkout, "line_20 = 20", "line_20 = 'mine'")
    assert verdicts(team.fails("refresh"))["mine"].startswith("obsolete")
    checkout.git("rebase", "--skip")
    team.make("export")
    assert team.read("0.35.0/series") == "on-mine.patch\n"


def test_another_release(team, checkout, publish):
    publish({"vllm/engine.py": "moved = 1\n" + NUMBERED.replace("= 18\n", "= 0\n")})
    checkout.make("bump", "TO=0.36.0")
    old = team.snapshot()
    assert "make refresh RELEASE=0.36.0" in team.refuses("tree", "RELEASE=0.36.0")
    team.make("refresh", "tree", "RELEASE=0.36.0")
    assert old.items() <= team.snapshot().items()
    engine = (checkout.tree / "vllm/engine.py").read_text()
    assert "line_18 = 0\nline_19 = 19\nline_20 = 'mine'\nline_21 = 'too'\n" in engine


def test_it_needs_an_overlay(checkout):
    assert "make refresh OVERLAY=folder" in checkout.refuses("refresh")


def test_a_resolved_conflict_keeps_the_description_and_our_patches(team, checkout):
    header = "X-Ticket: 7\nSubject: Mine\n\n## Purpose\nSee\n#1234 for why.\n---\n"
    team.write("0.35.0/series", "")
    team.add_patch("mine.patch", header + MINE)
    update(checkout, "line_20 = 20", "line_20 = 'ours'")
    team.fails("refresh")
    checkout.git("checkout", "--theirs", "vllm/engine.py")
    checkout.git("add", "-u")
    checkout.git("rebase", "--continue")
    team.make("export")
    assert team.read("0.35.0/mine.patch").startswith(header)
    engine = team.built()["vllm/engine.py"]
    assert engine.count("'patched'") == 2 and "line_20 = 'mine'" in engine


def test_several_commits_in_one_file_are_not_folded(team, checkout):
    team.write("0.35.0/series", "")
    team.add_patch("both.patch", MINE + ON_MINE)
    update(checkout, "line_1 = 1\n", "shift = 0\nline_1 = 1\n")
    assert "acme/both.patch holds several commits" in team.refuses("refresh")


def test_a_failure_leaves_nothing_to_export(team):
    team.add_patch("gone.patch", diff("vllm/gone.py", "a = 1", "a = 2"))
    assert "which this release does not have" in team.fails("refresh")
    assert "nothing to export" in team.refuses("export")


def test_a_last_line_without_its_end_conflicts_with_lines_after_it(team):
    team.write("0.35.0/series", "")
    bare = "\\ No newline at end of file\n"
    hunk = f"@@ -9,2 +9,2 @@\n line_19 = 19\n-line_20 = 20\n{bare}+line_20 = 0\n{bare}"
    team.add_patch("end.patch", edit("vllm/engine.py", hunk))
    assert verdicts(team.fails("refresh")) == {"end": "conflict vllm/engine.py"}


def test_names_that_another_release_lacks(team, checkout, publish):
    team.add_patch("use.patch", diff("vllm/routes.py", "ROUTES = []", "a.max_tokens"))
    publish({"vllm/sampling_params.py": "class Params:\n    limit: int = 16\n"})
    checkout.make("bump", "TO=0.36.0")
    output = checkout.fails("refresh", "RELEASE=0.36.0", team.variable)
    assert "acme/use.patch\n    max_tokens  (vllm/routes.py)" in output


@pytest.mark.parametrize("indent", ["", "    "])
def test_a_change_stays_out_of_its_functions_twin(team, checkout, indent):
    """A hunk names a function, but of a method only its class."""
    body = "".join(f"{indent}    {name} = True\n" for name in "abcXdef")

    def commit(internal):
        first = "class Both:\n" if indent else ""
        text = f"{first}{indent}def public():\n{body}\n{indent}def internal():\n"
        checkout.commit(f"Twins {len(internal)}", {"vllm/routes.py": text + internal})

    checkout.make("tree")
    commit(body)
    checkout.make("export")
    team.make("tree")
    commit(mine := body.replace("X = True", "X = False"))
    team.make("export")
    checkout.make("tree")
    commit(body.replace("f = True", "f = 1"))
    checkout.make("export")
    if indent:
        output = team.fails("refresh")
        assert "unsure\n  hunk #1 fits 2 places in vllm/routes.py" in output
        checkout.git("rebase", "--continue")
    team.make("export" if indent else "refresh")
    public, internal = team.built()["vllm/routes.py"].split("def internal():\n")
    assert body in public and internal == mine.replace("f = True", "f = 1")
