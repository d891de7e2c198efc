"""A changed dependency: the wheel's metadata, and the locks that follow it."""

import re

import pytest

from team import INFO, LOCK, lock_dependencies
from toy import edit, mail

UPSTREAM = [
    "fastapi[standard]>=1",
    "aiohttp>=3.14.4",
    "torch==2.14.0",
    "colorama; os_name == 'nt'",
]
RAISED = edit(
    "requirements/common.txt",
    "@@ -1,2 +1,2 @@\n fastapi[standard] >= 1 # why\n"
    "-aiohttp >= 3.14.4\n+aiohttp >= 3.14.5\n",
)


def required(metadata):
    return re.findall("Requires-Dist: (.*)", metadata)


def pins(lock):
    return dict(re.findall(r"(?m)^([\w-]+)\S*==(\S+)", lock))


@pytest.mark.parametrize(
    ("entry", "at", "line"),
    [
        ("AioHTTP >= 3.14.5", 1, "AioHTTP>=3.14.5"),
        ("fastapi<2", 0, "fastapi[standard]<2"),
        ("colorama>1", 3, 'colorama>1; os_name == "nt"'),
        ("colorama>1; os_name=='nt'", 3, 'colorama>1; os_name == "nt"'),
        ("aiohttp>=4; os_name=='nt'", 4, 'aiohttp>=4; os_name == "nt"'),
        ("torch==2.14.0+cu128", 2, "torch==2.14.0+cu128"),
        ("acme-plugin", 4, "acme-plugin"),
    ],
)
def test_requires_changes_one_line(team, entry, at, line):
    team.set(f'requires = ["{entry}"]')
    found = required(team.built()[f"{INFO}/METADATA"])
    assert found == [*UPSTREAM[:at], line, *UPSTREAM[at + 1 :]]


def test_no_other_pytorch_is_allowed(team):
    for other in (">2.14.0", "!=2.14.0", ">=2.14", " @ file:///torch-2.9.0-py3.whl"):
        team.set(f'requires = ["torch{other}"]')
        assert "line 3: the wheel's kernels were compiled" in team.refuses("wheel")


@pytest.mark.parametrize("pin", ["", 'requirements_file = "requirements/common.txt"\n'])
def test_a_patch_to_upstreams_list_loses_nothing(checkout, pin):
    checkout.replace("patches/0.35.0/release.toml", "[sdist]", f"{pin}[sdist]")
    checkout.add_patch("raise.patch", mail("Raise", RAISED))
    found = required(checkout.read_wheel("dist-info/METADATA"))
    assert found == [UPSTREAM[0], "aiohttp>=3.14.5", *UPSTREAM[2:]]


def test_the_lock_moves_only_as_far_as_it_must(team, checkout, index):
    checkout.borrow_ruff()
    lock_dependencies(checkout, index)
    ours = pins((checkout.release / LOCK).read_text())
    team.set('requires = ["aiohttp>=3.14.4,<4"]')
    assert "meets the overlay's dependencies" in team.make("lock")
    assert list(team.snapshot()) == ["overlay.toml"]

    team.set('requires = ["aiohttp>=3.14.5"]')
    team.make("lock")
    moved = ours | {"aiohttp": "3.14.5", "yarl": "1"}
    assert pins(lock := team.read(f"0.35.0/{LOCK}")) == moved
    assert "--hash=sha256:" in lock and index.url not in lock

    index.publish("aiohttp", "3.15.0")
    checkout.replace(f"patches/0.35.0/{LOCK}", "ray==1", "ray==2")
    assert "our lock has changed" in team.fails("lint")
    team.make("lock", "lint")
    assert pins(team.read(f"0.35.0/{LOCK}")) == moved | {"ray": "2"}
    team.make("lock", "UPGRADE=1")
    assert pins(team.read(f"0.35.0/{LOCK}"))["aiohttp"] == "3.15.0"

    team.set('requires = ["aiohttp>=9"]')
    assert "aiohttp" in team.fails("lock")
    team.write(f"0.35.0/{LOCK}", "my own notes\n")
    assert "was not written by `make lock`" in team.refuses("lock")
