"""The checks that other programs make for `make lint`."""

import subprocess
import sys
from pathlib import Path

ADAPTER = """from vllm.platform import Config


def size(config: Config) -> int:
    return config.size
"""
# mypy comes from the real checkout's environment: the toy index has none.
TYPE_CHECK = """
import pathlib, sys
from vllm_patches.checks import type_check
from vllm_patches.series import apply, pin, series
type_check.venvs.dev = lambda: pathlib.Path(sys.executable)
release = pin.load("0.35.0")
applied = apply.apply(release, series.load(release))
print(*type_check.problems(release, applied), sep="\\n")
"""


def test_an_adapter_is_checked_against_the_patched_source(checkout):
    """The toy's platform.py has errors of its own, which are not ours to report."""
    own = "patches/0.35.0/files/vllm/mask.py"
    checkout.borrow_pytest()
    checkout.write(
        own, ADAPTER + "\n\nfrom vllm.engine import line_10\nline_10.upper()\n"
    )
    assert checkout.python(TYPE_CHECK) == ""  # Unpatched, line_10 is a number.

    checkout.write(
        own, ADAPTER.replace("config.size", "config.sise") + "import vllm.lost\n"
    )
    misspelt, lost, *notes = checkout.python(TYPE_CHECK).splitlines()
    assert misspelt.startswith(f'{own}:5: error: "Config" has no attribute "sise"')
    assert lost.startswith(f"{own}:6: error:") and "vllm.lost" in lost
    assert all(note.startswith(own) for note in notes)


def test_a_package_may_import_only_from_the_rows_below_it(checkout):
    def lint_imports():
        return subprocess.run(
            [Path(sys.executable).with_name("lint-imports"), "--no-cache"],
            cwd=checkout.root,
            env={"PYTHONPATH": str(checkout.root / "scripts")},
            capture_output=True,
            text=True,
        )

    assert lint_imports().returncode == 0
    checkout.write(
        "scripts/vllm_patches/wheel/sideways.py", "from ..tree import export\n"
    )
    done = lint_imports()
    assert done.returncode and "vllm_patches.wheel.sideways" in done.stdout
