"""The patcher is killed, or a write fails, at each of its file operations in turn."""

import errno
import fcntl
import itertools
import os
import shutil
import signal
import sys
import traceback

import pytest

from patchers import exactly
from vllm_patches.host.errors import Failure
from vllm_patches.patcher import bundle, commands, installed, transaction

WRITES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.symlink", "os.utime"}
DONE, REFUSED, UNTOUCHED, CRASHED, KILLED = 0, 1, 2, 3, -signal.SIGKILL


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def interrupt():
    raise KeyboardInterrupt


def attempt(site, command, fault=None, at=0, lasting=False):
    """How a child ends that runs the command, and meets the fault at that operation."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    seen, status = 0, CRASHED

    def watch(event, args):
        nonlocal seen
        if event in WRITES or (event == "open" and args[2] & os.O_WRONLY):
            seen += 1
            if fault and (seen == at or (lasting and seen > at)):
                fault()

    try:
        sys.addaudithook(watch)
        with transaction.exclusive(site):
            command(installed.at(site))
        status = DONE if seen >= at else UNTOUCHED
    except (Failure, KeyboardInterrupt):
        status = REFUSED
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def refuses_import(site):
    try:
        exec((site / "vllm/__init__.py").read_text(), {"__name__": "no package"})
    except ImportError as error:
        return "Run it again" in str(error)


def without_work(found):
    return {p: v for p, v in found.items() if not p.startswith(transaction.WORK)}


class Scene:
    """A command, and the copy before and after it."""

    def __init__(self, install, name):
        self.site, self.saved = install.unpack().site, install.home / "saved"
        install.evaluate("import vllm.sampler")  # For its bytecode.
        patchers = install.patchers
        first, second = bundle.load(patchers.first), bundle.load(patchers.second)
        if name != "apply":
            install.run("apply", patcher=patchers.second if name == "revert" else None)
        self.command = {
            "apply": lambda copy: commands.apply(copy, first),
            "upgrade": lambda copy: commands.apply(copy, second),
            "revert": commands.revert,
        }[name]
        self.save()
        self.before = self.now()
        assert attempt(self.site, self.command) == DONE
        self.after = self.now()
        assert self.after != self.before

    def now(self):
        """Less what marshal writes, which may differ from run to run."""
        return {
            path: (mode, content[:16] if path.endswith(".pyc") else content)
            for path, (mode, _, content) in exactly(self.site).items()
        }

    def save(self):
        shutil.rmtree(self.saved, ignore_errors=True)
        shutil.copytree(self.site, self.saved)
        self._as_saved = self.now()

    def restore(self):
        if self.now() != self._as_saved:
            shutil.rmtree(self.site)
            shutil.copytree(self.saved, self.site)

    def each_fault(self, command, fault, **options):
        """How it ends with the fault at each operation, from the saved copy."""
        for at in itertools.count(1):
            self.restore()
            status = attempt(self.site, command, fault, at, **options)
            if status == UNTOUCHED:
                assert at > 20
                return
            yield status

    def settle(self):
        """The copy after another run that only looks."""
        assert attempt(self.site, lambda copy: None) == DONE
        return self.now()


@pytest.mark.parametrize("name", ["upgrade", "revert"])
def test_killed(install, name):
    scene, guarded = Scene(install, name), 0
    for status in scene.each_fault(scene.command, kill):
        assert status == KILLED
        if refuses_import(scene.site):
            guarded += 1
            assert scene.settle() == scene.before
        else:
            assert without_work(scene.now()) in (scene.before, scene.after)
            assert scene.settle() in (scene.before, scene.after)
    assert guarded > 20


@pytest.mark.parametrize(
    "name, fault", [("apply", fill_the_disk), ("revert", interrupt)]
)
def test_a_failure_is_undone_at_once(install, name, fault):
    scene = Scene(install, name)
    for status in scene.each_fault(scene.command, fault):
        if without_work(scene.now()) != scene.after:
            assert status == REFUSED and scene.now() == scene.before
        else:  # It struck while the work folder was being removed.
            assert status == (DONE if fault is fill_the_disk else REFUSED)


def test_a_disk_that_takes_no_more_writes(install):
    scene = Scene(install, "apply")
    for status in scene.each_fault(scene.command, fill_the_disk, lasting=True):
        wanted = {DONE: scene.after, REFUSED: scene.before}[status]
        assert refuses_import(scene.site) or without_work(scene.now()) == wanted
        assert scene.settle() == wanted


def test_killed_again_while_undoing(install):
    def kill_before_the_last_rename(event, args):
        if event == "os.rename" and str(args[0]).endswith("new/init"):
            kill()

    def stopped(copy):
        sys.addaudithook(kill_before_the_last_rename)
        scene.command(copy)

    scene = Scene(install, "upgrade")
    scene.restore()
    assert attempt(scene.site, stopped) == KILLED
    scene.save()
    for _ in scene.each_fault(lambda copy: None, kill):
        assert refuses_import(scene.site) or without_work(scene.now()) == scene.before
        assert scene.settle() == scene.before

    scene.restore()
    caught = "try: import vllm.engine\nexcept ImportError as error: print(error)"
    assert "stopped halfway" in install.evaluate(caught)
    output = install.run("apply", patcher=install.patchers.second)
    assert "are undone" in output and scene.now() == scene.after

    # A journal is not replayed over a vLLM that was installed since.
    shutil.rmtree(scene.site)
    shutil.copytree(scene.saved / transaction.WORK, scene.site / transaction.WORK)
    fresh = without_work(install.unpack().snapshot())
    install.run("revert")
    assert install.snapshot() == fresh


def test_two_patchers_take_turns(install):
    before, folder = install.unpack().snapshot(), os.open(install.site, os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    children = [install.start("apply") for _ in range(2)]
    for child in children:
        assert "Waiting for another patcher" in child.stdout.readline()
    assert install.snapshot() == before
    os.close(folder)
    outputs = sorted("is now" in child.communicate()[0] for child in children)
    assert outputs == [False, True] and not any(c.returncode for c in children)
    install.assert_true_record()
