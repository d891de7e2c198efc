"""The real patcher on the stock CPU build gives the code that the other tests run."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import vllm
from engines import RELEASE
from wheel_kind import ON_GPU

RUN = Path(__file__).parents[2] / "scripts" / "run.py"


def sources(package, version):
    """Its Python files, with a placeholder for its version."""
    return {
        path.relative_to(package): path.read_bytes().replace(version.encode(), b"V")
        for path in package.rglob("*.py")
    }


@pytest.mark.once
@pytest.mark.skipif(ON_GPU, reason="The CUDA wheel also has the CPU patch.")
def test_the_patched_stock_build_is_the_wheel(pytestconfig, tmp_path):
    def output(*command):
        return subprocess.check_output(command, text=True, cwd=tmp_path).strip()

    options = [f"--release={RELEASE}", f"--out={tmp_path}"]
    patcher = output(sys._base_executable, "-I", RUN, "patcher", *options)
    stock, site = Path(pytestconfig.getoption("stock")), tmp_path / "site"
    shutil.copytree(stock, site, ignore=shutil.ignore_patterns("__pycache__"))
    python = ["env", f"PYTHONPATH={site}", sys.executable, "-P"]

    output(*python, patcher, "apply")
    show = "import importlib.metadata as m; print(m.version('vllm'))"
    version = output(*python, "-c", show)
    assert version == f"{Path(patcher).stem.removeprefix('vllm-')}.inplace.stock.cpu"
    ours = sources(Path(vllm.__file__).parent, vllm.__version__)
    patched = sources(site / "vllm", version)
    assert not [path for path in ours | patched if ours.get(path) != patched.get(path)]

    output(*python, patcher, "revert")
    assert subprocess.call(["diff", "-rq", "-x", "__pycache__", stock, site]) == 0
