"""Lock files are marked as generated, and one environment has one."""

import hashlib
import subprocess

from toy import FILES, REPO, SDIST, make_sdist
from vllm_patches.wheel.resolve import HEADER

LOCK_BUILD = """
from vllm_patches.series import pin
from vllm_patches.wheel import lock
lock._lock_build(pin.load("{}"), upgrade=False)
print(*(release.build_lock.parent.name for release in pin.load_all()))
"""


def test_our_own_locks():
    locks = [*REPO.glob("patches/**/requirements-*.txt")]
    locks += REPO.glob("scripts/requirements-*.txt")
    texts = {lock.read_text() for lock in locks}
    assert len(texts) == len(locks) and all(text.startswith(HEADER) for text in texts)
    ask = ["git", "check-attr", "linguist-generated", *locks]
    assert subprocess.check_output(ask, cwd=REPO).count(b": set\n") == len(locks)


def test_releases_share_a_build_lock_while_their_builds_agree(checkout, index):
    pin = (checkout.release / "release.toml").read_text()

    def lock(version, requires):
        """The folder of each release's lock, after locking one with that need."""
        source = {"pyproject.toml": f'build-system.requires = ["{requires}"]'}
        sdist = index.files[f"vllm-{version}.tar.gz"] = make_sdist(version, source)
        old, new = (hashlib.sha256(data).hexdigest() for data in (FILES[SDIST], sdist))
        text = pin.replace("0.35.0", version).replace(old, new)
        checkout.write(f"patches/{version}/release.toml", text)
        return checkout.python(LOCK_BUILD.format(version))

    index.publish("cmake", "1")
    assert lock("0.35.0", "cmake") == "patches"
    index.publish("cmake", "2")
    assert lock("0.36.0", "cmake") == "patches patches"
    assert lock("0.36.0", "cmake>1") == "patches 0.36.0"
    assert "cmake==1" in (checkout.root / "patches/requirements-build.txt").read_text()
    assert lock("0.35.0", "cmake>1") == "patches 0.36.0"
    assert lock("0.36.0", "cmake>1") == "patches patches"
