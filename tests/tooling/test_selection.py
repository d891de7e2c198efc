"""What `make test` does with each release."""

from dataclasses import replace
from types import SimpleNamespace

from vllm_patches.checks.testing import with_engine_tests, with_unit_tests
from vllm_patches.host import paths
from vllm_patches.series import pin

# mypy comes from the real checkout's environment: the toy index has none.
CHECK = """
import pathlib, sys
from vllm_patches.checks import testing
from vllm_patches.series import pin
testing.venvs.dev = lambda: pathlib.Path(sys.executable)
print(testing.build_and_type_check(pin.load("0.35.0")))
"""


def test_the_default_and_the_other_engine_run_their_engine_tests():
    default, old = pin.load(paths.DEFAULT_RELEASE), pin.load("0.3.3")
    older, newer = (replace(default, version=each) for each in ("0.20.0", "9.0.0"))
    assert with_engine_tests([old, older, default, newer]) == [default, old]
    assert with_engine_tests([older]) == [older]


def test_the_unit_tests_run_once_for_equal_packages(tmp_path):
    def release(name, *pins):
        (lock := tmp_path / name).write_text("".join(f"{pin}\n" for pin in pins))
        return SimpleNamespace(engine_lock=lock)

    old = release("old", "torch==1", "numpy==2")
    new = release("new", "torch==2", "numpy==2")
    same = release("same", "torch==2", "numpy==2", "more==1")
    assert with_unit_tests([old, new, same]) == [old, new]
    assert with_unit_tests([same]) == [same]


def test_another_release_is_built_and_type_checked(checkout):
    checkout.borrow_pytest()
    assert checkout.python(CHECK) == "0"
    assert any(checkout.root.glob(".cache/wheels/vllm-0.35.0+*.whl"))
    checkout.write("patches/files/vllm/mask.py", "IDS: str = [1]\n")
    assert checkout.python(CHECK) == "1"
