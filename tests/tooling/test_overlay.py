"""Building with a team's overlay."""

import json

import pytest

from team import INFO, SETTINGS, diff
from test_wheel import pip
from toy import edit, line_hunk

PLAIN = diff("vllm/mask.py", "IDS = [1]", "IDS = [2]")
STAMP = "\t2026-12-01 10:00:00.000000000 +0000"
QUILT = f"Keep our ids\n\nIndex: vllm/vllm/mask.py\n{'=' * 67}\n" + PLAIN.replace(
    "a/vllm/mask.py", f"vllm.orig/vllm/mask.py{STAMP}"
).replace("b/vllm/mask.py", f"vllm/vllm/mask.py{STAMP}")


def test_a_build_says_whose_it_is(team, checkout, tmp_path):
    checkout.make("wheel")
    ours = checkout.wheel.read_bytes()
    team.add_patch("ids.patch", f"Subject: Keep our ids\n\n{PLAIN}")
    team.write("0.35.0/files/vllm/configs/E=8,N=1792.json", "{}\n")
    team.set('without = ["late"]\nrequires = ["aiohttp>=3.14.5"]')
    files = team.built()
    assert checkout.wheel.read_bytes() == ours
    assert files["vllm/mask.py"] == "IDS = [2]\n"
    assert files["vllm/configs/E=8,N=1792.json"] == "{}\n"
    assert "'0.35.0+patched.1.acme.2.h" in files["vllm/_version.py"]
    notice = files[f"{INFO}/licenses/NOTICE"]
    for line in ("acme's build", "leaves out late.patch", "acme/ids.patch: Keep our"):
        assert line in notice
    wheel = json.loads(files[f"{INFO}/sboms/vllm-patches.cdx.json"])["metadata"][
        "component"
    ]
    assert wheel["supplier"] == {"name": "acme"}
    assert {"acme.2", "late.patch", "aiohttp>=3.14.5"} <= {
        each["value"] for each in wheel["properties"]
    }

    verified = team.make("verify", f"WHEEL={team.wheel}")
    assert "vllm/mask.py  (mask.patch, acme/ids.patch)" in verified
    assert "Give OVERLAY=" in checkout.refuses("verify", f"WHEEL={team.wheel}")
    assert "and only then" in team.refuses("verify", f"WHEEL={checkout.wheel}")

    options = ["--no-deps", "-w", tmp_path / "out", f"-Coverlay={team.folder}"]
    assert pip(checkout, "wheel", checkout.root, *options).returncode == 0
    assert (tmp_path / "out" / team.wheel.name).read_bytes() == team.wheel.read_bytes()
    team.write("0.35.0/ids.patch", PLAIN.replace("[2]", "[3]"))
    assert "is of another series" in team.refuses("verify", f"WHEEL={team.wheel}")


@pytest.mark.parametrize("text", [PLAIN, QUILT, f"diff -u a b\n{PLAIN}"])
def test_a_patch_in_any_form_builds_and_stays_as_written(team, text):
    team.add_patch("ids.diff", text)
    before = team.snapshot()
    assert team.built()["vllm/mask.py"] == "IDS = [2]\n"
    assert "up to date" in team.make("tree", "export")
    assert team.snapshot() == before


def test_files_saved_on_windows_give_the_same_wheel(team):
    team.add_patch("ids.patch", QUILT)
    team.write("0.35.0/files/vllm/acme.py", "A = 1\nB = 2\n")
    team.make("wheel")
    on_unix, files = team.wheel.read_bytes(), team.snapshot()
    for path, (data, _) in files.items():
        team.write(path, "\ufeff" + data.decode().replace("\n", "\r\n"))
    team.write("0.35.0/files/vllm/Thumbs.db", b"\0")
    team.make("wheel")
    assert team.wheel.read_bytes() == on_unix
    before = team.snapshot()
    team.make("tree", "export")
    assert team.snapshot() == before


def test_commits_go_to_the_overlay(team, checkout):
    team.make("tree")
    checkout.commit(
        "Our ids", {"vllm/mask.py": "IDS = [2]\n", "vllm/acme.py": "A = 1\n"}
    )
    checkout.make("export")  # It remembers the overlay.
    assert set(team.snapshot()) == {
        "overlay.toml",
        "0.35.0/series",
        "0.35.0/our-ids.patch",
        "0.35.0/files/vllm/acme.py",
    }
    assert (checkout.root / "patches/files/vllm/mask.py").read_text() == "IDS = [1]\n"
    files = team.built()
    assert (files["vllm/mask.py"], files["vllm/acme.py"]) == ("IDS = [2]\n", "A = 1\n")

    checkout.amend("Change a late line", {"vllm/routes.py": "ROUTES = [1]\n"})
    assert "cannot change our commits" in team.refuses("export")


def test_an_edit_on_both_sides_overwrites_neither(team, checkout):
    team.add_patch("ids.patch", f"Subject: Ids\n\n{PLAIN}")
    team.make("tree")
    checkout.amend("Ids", {"vllm/mask.py": "IDS = [3]\n"})
    team.write("0.35.0/ids.patch", f"Subject: Ids\n\n{PLAIN.replace('[2]', '[4]')}")
    assert "changed both" in team.refuses("export")
    assert "not exported" in team.refuses("tree")


class TestWithout:
    @pytest.fixture(autouse=True)
    def more_patches(self, checkout):
        """One moves the lines of the next, and stands in its context."""
        checkout.make("tree")
        engine = (checkout.tree / "vllm/engine.py").read_text()
        engine = engine.replace("line_20", "above = 1\nline_20")
        checkout.commit("Above", {"vllm/engine.py": engine})
        checkout.commit("Beside", {"vllm/engine.py": engine.replace("= 20", "= 'b'")})
        checkout.commit("Uses", {"vllm/routes.py": "from vllm.mask import IDS\n"})
        checkout.make("export")

    def test_a_patch_that_only_stands_beside_another(self, team, checkout):
        team.set('without = ["above"]')
        engine = team.built()["vllm/engine.py"]
        assert "line_19 = 19\nline_20 = 'b'\n" in engine
        team.make("tree")
        assert (checkout.tree / "vllm/engine.py").read_text() == engine

    def test_a_patch_that_was_merged_into_another(self, team, checkout):
        late = "patches/0.35.0/late.patch"
        checkout.replace(late, "Drop-When", "Replaces: old.patch\nDrop-When")
        assert "Replaces" not in checkout.problems("series_problems")
        assert "up to date" in checkout.make("tree", "export")
        team.set('without = ["old"]')
        notice = "line 3: old is now a part of late, which stays in"
        assert team.make("wheel").count(notice) == 1
        files = team.built()
        assert "line_30 = 'patched'" in files["vllm/engine.py"]
        assert "leaves out" not in files[f"{INFO}/licenses/NOTICE"]
        assert "old.patch" not in files[f"{INFO}/sboms/vllm-patches.cdx.json"]
        team.set('without = ["old", "late"]')
        assert "stays in" not in team.make("wheel")
        assert "line_30 = 30" in team.built()["vllm/engine.py"]
        checkout.replace(late, "old.patch", "mask.patch")
        assert "is gone, not 'mask.patch'" in checkout.problems("series_problems")

    def test_a_patch_that_goes_with_another(self, team, checkout):
        uses = "patches/0.35.0/uses.patch"
        checkout.replace(uses, "\n---\n", "Goes-With: mask.patch\n---\n")
        team.set('without = ["mask"]')
        assert "vllm/mask.py" not in team.built()
        assert "Leaves out mask.patch\nLeaves out uses.patch\n" in team.make("status")
        team.set('without = ["uses"]')
        assert team.built()["vllm/mask.py"] == "IDS = [1]\n"
        assert "Goes-With" not in checkout.problems("series_problems")
        checkout.replace(uses, "With: mask.patch", "With: gone.patch")
        assert "file, not 'gone.patch'" in checkout.problems("series_problems")

    def test_a_patch_that_another_needs(self, team):
        assert "mask\n  needed by  uses\n" in team.make("status")
        team.set('without = [\n  "mask",\n]')
        assert 'toml, line 4: mask is needed by "uses"' in team.refuses("wheel")
        team.set('without = ["mask.patch", "uses"]')
        files = team.built()
        assert "vllm/mask.py" not in files
        assert files["vllm/engine.py"].count("'patched'") == 1
        assert "Leaves out mask.patch\n" in team.make("status")
        team.add_patch("ids.patch", PLAIN)
        assert "mask is needed by acme/ids.patch" in team.refuses("wheel")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (SETTINGS + "witout = []", "line 3: unknown key 'witout'. The keys are label"),
        ('\nlabel = "a b"\nrevision = 1', "line 2: the label 'a b' cannot be part of"),
        ('label = "cpu-team"\nrevision = 1', "line 1: vLLM would not use a GPU"),
        ('label = "a"\nrevision = "1"', "line 2: revision must be given, as a whole"),
        ("label = acme", "at line 1, column 9"),
        (SETTINGS + 'without = ["lat"]', "line 3: there is no patch 'lat'"),
        (SETTINGS + 'requires = ["a=1"]', "line 3: 'a=1' is no requirement"),
        (SETTINGS + 'requires = ["torch>=3"]', "line 3: the wheel's kernels were"),
    ],
)
def test_bad_settings(team, settings, message):
    team.write("overlay.toml", settings)
    refusal = team.refuses("wheel")
    assert message in refusal and "overlay.toml" in refusal


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            f"Subject: Faster\n\n{diff('csrc/attention.cu', '// tuned', '// ours')}",
            "bad.patch, line 3: it changes csrc/attention.cu",
        ),
        (edit("vllm/engine.py", line_hunk(20, at=18)), "Run `make refresh`"),
        (diff("vllm/mask.py", "IDS = [1]", "IDS = ["), "vllm/mask.py, line 1"),
        (PLAIN.replace("/vllm/mask", "/lost"), "lost.py, which is neither in the pack"),
        (f"Only in b/vllm: new.py\n{PLAIN}", "and does not hold that file"),
    ],
)
def test_bad_patches(team, text, message):
    team.add_patch("bad.patch", text)
    assert message in team.refuses("wheel")


def test_a_wheel_never_silently_lacks_the_teams_patches(team, checkout):
    assert "is no folder" in checkout.refuses("wheel", "OVERLAY=../none")
    assert "overlay.toml is missing" in checkout.refuses("wheel", "OVERLAY=..")
    assert "works on our series alone" in team.refuses("test")
    for misplaced in ("series", "patches/series", "0.35.0/patches/series"):
        team.write(misplaced, "ids.patch\n")
        assert f"{misplaced} is not read there" in team.refuses("wheel")
        (team.folder / misplaced).unlink()
    team.write("0.34.0/series", "")
    assert "none for 0.35.0" in team.refuses("wheel")
    team.write("0.35.0/ids.patch", PLAIN)
    assert "series is missing" in team.refuses("wheel")
    team.write("0.35.0/series", "")
    checkout.borrow_ruff()
    assert "ids.patch: not in the series" in team.fails("lint")
