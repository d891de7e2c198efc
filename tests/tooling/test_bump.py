import hashlib
import re
import tomllib

import pytest

from toy import (
    NEW_WHEEL,
    NUMBERED,
    SOURCE,
    edit,
    line_hunk,
    mail,
    verdicts,
)

CLASH = {"vllm/sampler.py": "MASK = None\n"}


def new_series(checkout):
    return (checkout.root / "patches/0.36.0/series").read_text().split()


def test_the_newest_release(checkout, publish, index):
    assert "nothing to adopt" in checkout.make("bump", "TO=newest")
    publish({})
    index.files["vllm-0.37.0rc1.tar.gz"] = index.files["vllm-0.9.0.tar.gz"] = b""
    checkout.make("bump", "TO=newest")
    assert len(new_series(checkout)) == 3


def test_companions_stay_with_their_release(checkout, publish):
    line = 'companions = ["ray[llm]==2.61.*"]\n'
    checkout.replace("patches/0.35.0/release.toml", "[sdist]", f"{line}[sdist]")
    publish({})
    checkout.make("bump", "TO=0.36.0")
    assert line in (checkout.release / "release.toml").read_text()
    assert "ray" not in (checkout.root / "patches/0.36.0/release.toml").read_text()


def test_clean_and_merged(checkout, publish):
    crlf = edit("vllm/windows.py", "@@ -1,2 +1,2 @@\n a = 1\r\n-b = 2\r\n+b = 3\r\n")
    checkout.add_patch("crlf.patch", mail("[Core][V1] Brackets", crlf))
    checkout.replace("patches/0.35.0/series", "late", "# why\nlate")
    engine = "moved = 1\n" + NUMBERED.replace("line_27 = 27", "line_27 = 0")
    renamed = {"vllm/windows.py": None, "vllm/dos.py": SOURCE["vllm/windows.py"]}
    publish({"vllm/engine.py": engine} | renamed)
    for_upstream = "for-upstream/late/tests/test_late.py"
    checkout.write(f"patches/0.35.0/{for_upstream}", "")
    old = checkout.snapshot("patches")

    assert verdicts(checkout.make("bump", "TO=0.36.0")) == {
        "cpu-build": "clean",
        "mask": "clean",
        "late": "merged",
        "crlf": "merged",
    }
    assert old.items() <= checkout.snapshot("patches").items()
    new = checkout.root / "patches/0.36.0"
    assert (new / "series").read_text() == (checkout.release / "series").read_text()
    assert (new / for_upstream).exists()
    assert b"Subject: [Core][V1] Brackets" in (new / "crlf.patch").read_bytes()
    pin = tomllib.loads((new / "release.toml").read_text())
    assert (pin["tag"], pin["commit"]) == ("v0.36.0", "abc123")
    digest = hashlib.sha256(b"a wheel").hexdigest()
    assert list(pin["wheels"].values()) == [{"file": NEW_WHEEL, "sha256": digest}]
    assert checkout.problems("series_problems") == ""
    checkout.make("tree", "RELEASE=0.36.0")
    assert (checkout.tree / "vllm/dos.py").read_bytes() == b"a = 1\r\nb = 3\r\n"


class TestConflict:
    @pytest.fixture(autouse=True)
    def output(self, checkout, publish):
        again = "@@ -1 +1 @@\n-MASK = True\n+MASK = 2\n"
        checkout.add_patch("again.patch", mail("Again", edit("vllm/sampler.py", again)))
        uses = line_hunk(20).replace("line_20 = 'patched'", "from vllm.mask import IDS")
        checkout.add_patch("uses.patch", mail("Uses", edit("vllm/engine.py", uses)))
        publish(CLASH)
        return checkout.fails("bump", "TO=0.36.0")

    def test_going_on(self, checkout, output):
        assert verdicts(output) == {
            "cpu-build": "clean",
            "mask": "conflict vllm/sampler.py",
            "late": "clean",
            "again": "conflict vllm/sampler.py",  # It edits the line in conflict.
            "uses": "clean",
        }
        assert checkout.git("show", "upstream:vllm/sampler.py") == "MASK = None\n"
        assert "<<<<<<<" in (checkout.tree / "vllm/sampler.py").read_text()
        checkout.write("vllm/vllm/sampler.py", "MASK = True\n")
        for command in (["export"], ["tree"], ["bump", "TO=0.36.0"]):
            assert "in a rebase" in checkout.refuses(*command)
        assert not (checkout.root / "patches/0.36.0").exists()
        checkout.git("add", "-u")
        checkout.git("rebase", "--continue")
        assert "not exported" in checkout.refuses("tree")
        assert "holds 0.36.0" in checkout.refuses("export", "RELEASE=0.35.0")
        checkout.write("patches/files/vllm/mask.py", "IDS = [2]\n")
        assert "Kept edits" in checkout.make("export")
        assert len(new_series(checkout)) == 5
        assert (
            "-MASK = None" in (checkout.root / "patches/0.36.0/mask.patch").read_text()
        )
        assert checkout.problems("series_problems") == ""

    def test_giving_up(self, checkout, output):
        assert "git -C vllm rebase --abort" in output
        checkout.git("rebase", "--abort")
        assert "up to date" in checkout.make("export")
        assert checkout.git("show", "upstream:vllm/sampler.py") == "MASK = False\n"
        checkout.make("tree")
        assert not (checkout.root / "patches/0.36.0").exists()
        assert not (checkout.tree / ".git/vllm-patches-bump").exists()


def test_upstream_tests_that_the_release_lacks_are_left_out(checkout, publish):
    listed = '["v1", "v1/test_a.py", "test_gone.py"]'
    checkout.replace("patches/0.35.0/release.toml", '["test_engine.py"]', listed)
    publish({"tests/v1/test_a.py": ""})
    assert "0.36.0 lacks them: test_gone.py\n" in checkout.make("bump", "TO=0.36.0")
    pin = tomllib.loads((checkout.root / "patches/0.36.0/release.toml").read_text())
    assert pin["upstream_tests"] == ["v1", "v1/test_a.py"]


def test_a_conflict_behind_another_is_named(checkout, publish):
    publish(CLASH | {"vllm/engine.py": NUMBERED.replace("= 30\n", "= 0\n")})
    output = checkout.fails("bump", "TO=0.36.0")
    assert verdicts(output)["late"] == "conflict vllm/engine.py"


def test_names_that_the_new_release_lacks(checkout, publish):
    """No merge sees these: the files never conflict, and each of them imports."""
    uses = (
        "from vllm.routes import ROUTES\nfrom vllm.platform import Config\n\n"
        "Config().size = Config().own_name = len(ROUTES)\n"
    )
    checkout.write("patches/files/vllm/mask.py", uses)
    hook = line_hunk(20).replace("'patched'", "line_1")
    checkout.add_patch("hook.patch", mail("Hook", edit("vllm/engine.py", hook)))
    publish(
        {
            "vllm/platform.py": "class Config:\n    rows: int\n",
            "vllm/routes.py": "",
            "vllm/api.py": "ROUTES = []\n",
            "vllm/engine.py": NUMBERED.replace("line_1 =", "first ="),
        }
    )
    listed = (
        "0.36.0 lacks:\n  mask.patch\n    size  (vllm/mask.py)\n"
        "    vllm.routes.ROUTES  (vllm/mask.py)\n"
        "  hook.patch\n    line_1  (vllm/engine.py)\n"
    )
    output = checkout.fails("bump", "TO=0.36.0")
    assert listed in output and set(verdicts(output).values()) == {"clean"}
    assert not (checkout.root / "patches/0.36.0").exists()
    assert listed in checkout.fails("export")
    assert len(new_series(checkout)) == 4


def test_a_name_that_a_hook_declares_is_not_missing(checkout, publish):
    """The old release happens to use the word too, and the new one does not."""
    hook = line_hunk(20).replace("line_20 = 'patched'", "class Own: size: int")
    checkout.add_patch("hook.patch", mail("Hook", edit("vllm/engine.py", hook)))
    checkout.write("patches/files/vllm/mask.py", "IDS = [object().size]\n")
    publish({"vllm/platform.py": "class Config:\n    rows: int\n"})
    output = checkout.make("bump", "TO=0.36.0")
    assert "Next: make lock lint" in output and "up to date" not in output


def test_an_obsolete_patch_waits_for_the_maintainer(checkout, publish):
    publish({"vllm/engine.py": NUMBERED.replace("= 30\n", "= 'patched'\n")})
    assert verdicts(checkout.fails("bump", "TO=0.36.0"))["late"].startswith("obsolete")
    assert "in a rebase" in checkout.refuses("export")
    checkout.git("rebase", "--skip")
    checkout.make("export")
    assert new_series(checkout) == ["cpu-build.patch", "mask.patch"]


def test_an_obsolete_patch_that_adds_a_file(checkout, publish):
    engine = NUMBERED.replace("= 10\n", "= 'patched'\n")
    publish({"vllm/engine.py": engine, "vllm/sampler.py": "MASK = True\n"})
    output = checkout.fails("bump", "TO=0.36.0")
    assert verdicts(output)["mask"].startswith("obsolete") and "obsolete.\n" in output
    assert "edits no file" in checkout.refuses("export")
    checkout.git(*re.search("Give up: git -C vllm (.*)", output)[1].split())
    assert "up to date" in checkout.make("export")


@pytest.mark.parametrize(
    ("to", "message"),
    [
        ("", "is no version"),
        ("../x", "is no version"),
        ("v0.35.0", "patches/0.35.0 exists"),
        ("9.9", "lists no vllm-9.9.tar.gz"),
        ("0.36.0", "lists no wheel"),
    ],
)
def test_refusals(checkout, index, publish, to, message):
    publish({})
    del index.files[NEW_WHEEL]
    checkout.make("tree")
    assert message in checkout.refuses("bump", f"TO={to}")


def test_unexported_work_stays(checkout, publish):
    publish({})
    checkout.make("tree")
    checkout.write("vllm/vllm/sampler.py", "mine\n")
    assert "uncommitted" in checkout.refuses("bump", "TO=0.36.0")


def test_an_interrupted_bump_can_be_run_again(checkout, publish):
    publish({})
    checkout.make("tree")
    old, hook = checkout.snapshot("patches"), checkout.tree / ".git/hooks/post-commit"
    checkout.write(hook, "#!/bin/sh\nkill -TERM 0\n")
    hook.chmod(0o755)
    process = checkout.start("bump", "TO=0.36.0", start_new_session=True)
    assert "Interrupted" in process.communicate()[0]
    assert checkout.snapshot("patches") == old
    hook.unlink()
    checkout.make("bump", "TO=0.36.0")
    assert len(new_series(checkout)) == 3
