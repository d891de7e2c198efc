"""`make refresh`, after an update of ours."""

import re

import pytest

from toy import NUMBERED, edit, line_hunk, verdicts

HEADER = "Origin: our ticket 7\n\nWhy we need it.\n\n"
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
        assert re.search("line_20 = 'ours'\n=======\nline_20 = 'mine'\n", marked)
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
