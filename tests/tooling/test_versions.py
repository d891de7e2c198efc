"""One version names one code, and versions sort as the code was made."""

import re
import sys

import pytest
from packaging.version import Version

from team import SETTINGS, diff
from test_wheel import pip
from toy import REPO

PIN, MASK = "patches/0.35.0/release.toml", "patches/files/vllm/mask.py"


def version(maker, *variables):
    """Of the wheel that a checkout or a team builds now."""
    return Version(re.search(r"dist/vllm-(.*?)-", maker.make("wheel", *variables))[1])


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        (MASK, "[1]", "[2]"),
        ("patches/0.35.0/late.patch", "'patched'", "'again'"),
        ("patches/0.35.0/series", "late.patch", ""),
    ],
)
def test_an_edit_never_builds_under_a_released_version(checkout, path, old, new):
    assert str(version(checkout)) == "0.35.0+patched.1"
    checkout.replace(path, old, new)
    edited = version(checkout)
    digest = checkout.make("verify", f"WHEEL={checkout.wheel}").split("sha256:")[1]
    assert str(edited) == f"0.35.0+patched.1.1.h{digest[:12]}"
    checkout.make("release")
    assert str(version(checkout)) == "0.35.0+patched.2"


def test_the_order_holds_for_each_device_and_label(checkout, team):
    checkout.replace(PIN, "[sdist]", "compile_cpu = false\n[sdist]")
    checkout.replace("patches/0.35.0/series", "cpu-build.patch\n", "")
    team.write("overlay.toml", SETTINGS.replace("acme", "zeta"))

    def versions():
        return [version(checkout), version(checkout, "DEVICE=cpu"), version(team)]

    checkout.make("release")
    last = versions()
    checkout.replace(MASK, "[1]", "[2]")
    between = versions()
    checkout.make("release")
    assert max(last) < min(between) and max(between) < min(versions())


def test_a_series_that_was_never_released(checkout):
    (checkout.release / "released.txt").unlink()
    checkout.replace(PIN, "revision = 1\n", "")
    assert Version("0.35.0") < version(checkout) < Version("0.35.0+patched.1")
    checkout.replace(PIN, "[sdist]", "revision = 5\n[sdist]")
    assert Version("0.35.0+patched.4") < version(checkout) < Version("0.35.0+patched.5")
    assert "Recorded 0.35.0+patched.5" in checkout.make("release")


def test_each_change_of_an_overlay_is_another_version(team, checkout):
    seen = [version(team)]
    team.add_patch("ids.patch", diff("vllm/mask.py", "IDS = [1]", "IDS = [2]"))
    seen.append(version(team))
    for lines in ('without = ["late"]', 'requires = ["aiohttp>=3.14.5"]'):
        team.set(lines)
        seen.append(version(team))
    assert len(set(seen)) == 4 and checkout.wheels() == [team.wheel]
    assert Version("0.35.0+patched.1.acme.2") < min(seen)
    team.write("overlay.toml", SETTINGS.replace("2", "3"))
    assert max(seen) < version(team)


def test_the_readmes_command_installs_the_code_of_the_moment(checkout, tmp_path):
    """In either order of two digests, and beside other wheels in dist/."""
    assert 'pip install "$(make -s wheel)"' in (REPO / "README.md").read_text()
    checkout.env |= {"PIP_NO_DEPS": "1", "PIP_PREFIX": str(tmp_path / "prefix")}
    site = tmp_path / "prefix/lib/python{}.{}/site-packages".format(*sys.version_info)
    checkout.env["PYTHONPATH"] = str(site)
    checkout.make("wheel")
    for ids in ("IDS = [2]\n", "IDS = [3]\n", "IDS = [2]\n"):
        checkout.write(MASK, ids)
        wheel = checkout.root / checkout.make("-s", "wheel").strip()
        assert pip(checkout, "install", "-U", wheel).returncode == 0
        assert (site / "vllm/mask.py").read_text() == ids
    assert len(checkout.wheels()) == 2  # The released one stays.
