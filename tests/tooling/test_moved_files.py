"""`make refresh` follows our added files to their new places."""

from team import diff
from toy import edit

FIRST, SECOND = ("".join(f"{name}_{n} = {n}\n" for n in range(12)) for name in "ab")
MOVES = """# Old, then new.
vllm/old/whole.py vllm/new/whole.py
vllm/old/whole.py vllm/of_another_engine.py
vllm/old/split.py vllm/new/first.py
vllm/old/split.py vllm/new/second.py
"""


def add(checkout, former, files):
    """mask.patch adds these files in the place of the former ones."""
    for path in former:
        (checkout.root / "patches/files" / path).unlink()
    for path, text in files.items():
        checkout.write(f"patches/files/{path}", text)
    lines = ("".join(f"Adds: {path}\n" for path in each) for each in (former, files))
    checkout.replace("patches/0.35.0/mask.patch", *lines)


def test_moved_and_split_files(team, checkout):
    whole = "from vllm.old.split import a_0\n\nWHOLE = 1\n"
    old = {"vllm/old/split.py": FIRST + SECOND, "vllm/old/whole.py": whole}
    add(checkout, ["vllm/mask.py"], old)
    team.make("tree")
    mine = (FIRST + SECOND).replace("_4 = 4", "_4 = 'mine'")
    changes = {
        "vllm/old/split.py": mine,
        "vllm/old/whole.py": whole.replace(
            "\n\n", "\nfrom vllm.routes import ROUTES\n\n"
        ),
        "vllm/old/acme.py": "from vllm.old.whole import WHOLE\n",
    }
    checkout.commit("Mine", changes)
    team.make("export")
    in_package = edit("old/whole.py", "@@ -3,2 +3,2 @@\n \n-WHOLE = 1\n+WHOLE = 2\n")
    team.add_patch("in-package.patch", in_package)

    whole = whole.replace("old.split", "new.first")
    new = {"first": FIRST, "second": SECOND, "whole": whole}
    add(checkout, old, {f"vllm/new/{name}.py": text for name, text in new.items()})
    checkout.write("patches/moved.txt", MOVES)
    assert "Run `make refresh`" in team.refuses("wheel")
    assert "vllm/old/split.py is now vllm/new/second.py" in team.make("refresh")
    files = team.built()
    assert files["vllm/new/first.py"] + files["vllm/new/second.py"] == mine
    assert files["vllm/new/whole.py"] == (
        "from vllm.new.first import a_0\nfrom vllm.routes import ROUTES\n\nWHOLE = 2\n"
    )
    assert files["vllm/old/acme.py"] == "from vllm.new.whole import WHOLE\n"
    assert "nothing to merge" in team.make("refresh")


def test_an_overlay_that_only_imports_a_moved_file(team, checkout):
    team.add_patch(
        "use.patch", diff("vllm/routes.py", "ROUTES = []", "from vllm.was import IDS")
    )
    checkout.write("patches/moved.txt", "vllm/was.py vllm/mask.py\n")
    assert "has moved: run `make refresh`" in team.refuses("wheel")
    team.make("refresh")
    assert team.built()["vllm/routes.py"] == "from vllm.mask import IDS\n"
