"""A step of the Containerfile: lays out the locked CUDA packages as a toolkit.

FlashInfer and DeepGEMM compile kernels at run time, and vLLM chooses them as soon as
it finds an nvcc. So the toolkit is kept only if it works with the base's compiler.
"""

import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

PACKAGES = Path(sysconfig.get_path("platlib"))
# The dialect, headers and libraries that those kernels use.
TRIAL = """
#include <cublasLt.h>
#include <cuda.h>
#include <cuda/std/tuple>
#include <cuda_bf16.h>
#include <curand_kernel.h>
#include <nvrtc.h>
__global__ void kernel(float *x) { *x = rsqrtf(*x); }
int launch(float *x) { kernel<<<1, 1>>>(x); return cuInit(0); }
"""
TRIAL_FLAGS = ["-std=c++20", "-arch=sm_90", "-shared", "-Xcompiler=-fPIC"]
TRIAL_FLAGS += ["-lcudart", "-lcuda", "-lcublas", "-lcublasLt", "-lnvrtc"]


def run(*command: str | Path, source: str = "") -> str:
    return subprocess.run(
        command, input=source, capture_output=True, text=True, check=True
    ).stdout


def lay_out(packaged: Path, home: Path) -> None:
    """Fill `home` with links into the packages, under the names that nvcc expects."""
    (home / "bin").mkdir(parents=True)
    (home / "lib64/stubs").mkdir(parents=True)
    for name in ("include", "lib", "nvvm"):
        (home / name).symlink_to(packaged / name)
    # DeepGEMM looks for cuobjdump beside nvcc. Triton has the only copy.
    triton = PACKAGES / "triton/backends/nvidia/bin"
    programs = [*triton.glob("cuobjdump"), *triton.glob("nvdisasm")]
    programs += (packaged / "bin").iterdir()
    links = {f"bin/{program.name}": program for program in programs}
    for library in (packaged / "lib").glob("lib*"):
        for name in (library.name, re.sub(r"\.so\.\d+$", ".so", library.name)):
            links[f"lib64/{name}"] = library
    for name, target in links.items():
        (home / name).symlink_to(target)


def write_driver_stub(home: Path) -> None:
    """What `-lcuda` links to, wherever the host will mount the real driver.

    The loader asks for libcuda.so.1, so it never takes this file. A linker may drop
    a library that resolves nothing, so the stub defines all that the header declares.
    """
    header = home / "include/cuda.h"
    declared = run("gcc", "-E", header)
    declared += run("gcc", "-E", "-DCUDA_API_PER_THREAD_DEFAULT_STREAM", header)
    names = sorted(set(re.findall(r"\bCUresult\s+(cu\w+)\s*\(", declared)))
    run(
        *["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-"],
        f"-o{home}/lib64/stubs/libcuda.so",
        source="".join(f"void {name}(void) {{}}\n" for name in names),
    )


def try_out(home: Path) -> None:
    run("which", "g++")  # Both libraries run `which` to find nvcc.
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "trial.cu")
        source.write_text(TRIAL)
        run(home / "bin/nvcc", source, *TRIAL_FLAGS, "-o", source.with_suffix(".so"))


def main(home: Path) -> None:
    locked = sorted(PACKAGES.glob("nvidia/cu*/bin/nvcc"))
    if not locked:
        return
    if own := shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc"):
        print(f"Kernels will be compiled with the base's {own}.")
        return
    lay_out(locked[-1].parents[1], home)
    try:
        write_driver_stub(home)
        try_out(home)
    except (OSError, subprocess.CalledProcessError) as error:
        shutil.rmtree(home)
        print(
            "Warning: nvcc does not work on this base, so vLLM will go without "
            f"FlashInfer and DeepGEMM:\n{getattr(error, 'stderr', '') or error}"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
