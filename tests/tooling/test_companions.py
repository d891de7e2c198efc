"""A pin's `companions`: packages that require this very release of vLLM."""

import re
import subprocess

import pytest

from team import LOCK, lock_dependencies
from toy import edit, mail

PIN = "patches/0.35.0/release.toml"
AUDIO = edit(
    "requirements/common.txt",
    "@@ -1,2 +1,3 @@\n fastapi[standard] >= 1 # why\n aiohttp >= 3.14.4\n"
    "+soxr; extra == 'audio'\n",
)
# Not `make lock`, which would also lock the tools that all toy checkouts share.
LOCK_RELEASE = """
from vllm_patches.series import pin
from vllm_patches.wheel import lock
lock._lock_release(pin.load("0.35.0"), upgrade=False)
"""


def pins(lock):
    return dict(re.findall(r"(?m)^([\w-]+)\S* ?(?:==|@) ?(\S+)", lock))


def set_companion(checkout, line):
    keys = f'compile_cpu = false\ncompanions = ["{line}"]\n'
    checkout.replace(PIN, "[sdist]", f"{keys}[sdist]")


@pytest.fixture(autouse=True)
def published(checkout, index):
    lock_dependencies(checkout, index)
    checkout.write("patches/0.35.0/series", "")  # The toy's CPU patch needs compiling.
    checkout.add_patch("audio.patch", mail("Give the extra a package", AUDIO))
    checkout.write("pyproject.toml", "[dependency-groups]\nimage = []\nengine-v1 = []")
    index.publish("batch", "1", "vllm[audio]==0.35.0", "arrow")
    index.publish("batch", "2", "vllm[audio]==0.36.0")
    index.publish("vllm", "0.36.0")
    index.publish("arrow", "1")
    index.publish("soxr", "1")


def test_they_are_locked_against_our_wheel(checkout):
    set_companion(checkout, "batch")
    checkout.python(LOCK_RELEASE)
    for name in ("requirements-engine.txt", LOCK):
        lock = (checkout.release / name).read_text()
        assert {"batch": "1", "arrow": "1"}.items() <= pins(lock).items()
        assert ("soxr" in pins(lock)) == (name == LOCK)
        assert "vllm" not in lock


def test_one_that_needs_another_release_is_refused(checkout, capfd):
    set_companion(checkout, "batch==2")
    with pytest.raises(subprocess.CalledProcessError):
        checkout.python(LOCK_RELEASE)
    assert "vllm[audio]==0.36.0" in capfd.readouterr().err


def test_an_overlays_lock_keeps_them(checkout, team):
    set_companion(checkout, "batch")
    team.set('requires = ["aiohttp>=3.14.5"]')
    team.make("lock")
    lock = team.read(f"0.35.0/{LOCK}")
    assert {"batch": "1", "aiohttp": "3.14.5"}.items() <= pins(lock).items()
    assert "vllm" not in lock


def test_one_that_is_no_requirement(checkout):
    set_companion(checkout, "ray llm")
    assert "companions lists 'ray llm', which is no" in checkout.refuses("wheel")
