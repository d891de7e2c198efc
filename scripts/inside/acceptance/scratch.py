"""A temporary folder, and an environment that keeps engines in it and on loopback."""

import os
import site
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from vllm_patches.host import process
from vllm_patches.host.errors import Failure

_SETTINGS = process.PRIVATE | {
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    # vLLM would ask NVIDIA's server, and then choose kernels that need a download.
    "FLASHINFER_CUBINS_REPOSITORY": "file:///dev/null",
    "NCCL_SOCKET_IFNAME": "lo",
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
_PLACES = (
    "HOME",
    "TMPDIR",
    "XDG_CACHE_HOME",
    "XDG_CONFIG_HOME",
    "HF_HOME",
    "CUDA_CACHE_PATH",
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "FLASHINFER_WORKSPACE_BASE",
    "VLLM_CACHE_ROOT",
    "VLLM_CONFIG_ROOT",
    "VLLM_RPC_BASE_PATH",
)
"""The variables that say where vLLM and its libraries write."""
_FOR_OTHER_SERVERS = (
    "VLLM_API_KEY",
    "VLLM_PORT",
    "VLLM_JUMP_FORWARD",
    "VLLM_VOCAB_LIMIT",
    "VLLM_CPU_KVCACHE_SPACE",
    "PROMETHEUS_MULTIPROC_DIR",
)


@contextmanager
def folder() -> Iterator[Path]:
    """Yields the folder, once this process and its children are set up to use it.

    Other variables stay, since an image may choose its kernels by them.
    """
    with tempfile.TemporaryDirectory(prefix="accept") as name:
        for variable in list(os.environ):
            if variable in _FOR_OTHER_SERVERS or variable.lower().endswith("_proxy"):
                del os.environ[variable]
        if not os.getenv("FLASHINFER_CUBIN_DIR"):  # The usual one is in the home.
            os.environ.pop("VLLM_HAS_FLASHINFER_CUBIN", None)
        # Workers import `plugins`. Nothing may hide a package that the user has.
        path = [os.getenv("PYTHONPATH"), str(Path(__file__).parents[1])]
        os.environ.update(
            _SETTINGS | dict.fromkeys(_PLACES, name),
            PYTHONPATH=os.pathsep.join(filter(None, path)),
            # Kernels are compiled with the `ninja` beside Python, activated or not.
            PATH=os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")]),
            PYTHONUSERBASE=site.getuserbase(),
        )
        tempfile.tempdir = name
        _keep_bytecode_in(Path(name, "bytecode"))
        yield Path(name)


def require_executable(folder: Path) -> None:
    """Raises `Failure` if kernels that are compiled into the folder cannot be run."""
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise Failure(
            f"{folder.parent} is mounted with noexec, so the kernels that are compiled "
            "there cannot be loaded. Set TMPDIR to another folder."
        )


def _keep_bytecode_in(folder: Path) -> None:
    """Write none into the installation. If it has none, compile each file only once."""
    torch = find_spec("torch")
    if torch and torch.cached and Path(torch.cached).exists():
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    else:
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = sys.pycache_prefix = str(folder)
        sys.dont_write_bytecode = False
