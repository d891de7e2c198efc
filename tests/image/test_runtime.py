"""What a GPU's host and the kernels compiled at run time expect of the image."""

import subprocess

import pytest

from builder import REPO, Image, only_loopback

STEP = "python /opt/vllm/cuda_toolkit.py toolkit"
# FlashInfer's import would otherwise ask the GPU.
HOPPER = {"FLASHINFER_CUDA_ARCH_LIST": "9.0a"}
FOUND = """
from vllm.utils import deep_gemm, flashinfer
print(flashinfer.has_flashinfer(), deep_gemm._deep_gemm_nvcc_path())
"""
SAMPLER = """
from flashinfer.jit.sampling import gen_sampling_module
print(callable(gen_sampling_module().build_and_load().top_k_top_p_sampling_from_probs))
"""
FP8_GEMM = """
#include <deep_gemm/impls/sm90_fp8_gemm_1d2d.cuh>
void *kernel = (void *)&deep_gemm::sm90_fp8_gemm_1d2d_impl<
    cute::UMMA::Major::K, 0, 4096, 4096, 1, 128, 128, 128, 128, 128, 128, 4, 128, 256,
    1, false, 132, deep_gemm::GemmType::Normal, cutlass::bfloat16_t>;
"""
CALLS = """
#include <cublasLt.h>
#include <cuda.h>
#include <nvrtc.h>
extern "C" int driver() { return cuInit(0); }
extern "C" int libraries() {
    int major, minor;
    nvrtcVersion(&major, &minor);
    return major == __CUDACC_VER_MAJOR__ && minor == __CUDACC_VER_MINOR__
        && CUDART_VERSION == major * 1000 + minor * 10 && cublasLtGetVersion();
}
"""
AUDIO = """
import wave
from vllm.multimodal.media.audio import load_audio
with wave.open("second.wav", "wb") as file:
    file.setparams((1, 2, 16000, 0, "NONE", ""))
    file.writeframes(bytes(32000))
samples, rate = load_audio("second.wav", sr=16000)
print(len(samples), rate)
"""


@pytest.fixture(autouse=True)
def offline():
    """FlashInfer downloads what it lacks."""
    with only_loopback():
        yield


@pytest.fixture(scope="module")
def gke(work):
    """A stand-in for the driver, where GKE mounts it."""
    root = work / "nvidia"
    for folder in ("bin", "lib64"):
        (root / folder).mkdir(parents=True)
    (root / "bin/nvidia-smi").write_text("#!/bin/sh\necho stand-in\n")
    (root / "bin/nvidia-smi").chmod(0o755)
    command = ["gcc", "-shared", "-xc", "-", "-o", root / "lib64/libcuda.so.1"]
    subprocess.run(command, input=b"int cuInit(int f) { return 100; }", check=True)
    return {"/usr/local/nvidia": root}


def python(image, code, **options):
    return image.run("python", "-c", code, **options).splitlines()[-1]


def test_a_driver_is_found_where_gke_mounts_it(image, gke):
    call = "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    assert python(image, call, shared=gke) == "100"
    assert image.run("sh", "-c", "nvidia-smi", shared=gke) == "stand-in"
    # An empty entry would stand for the working directory.
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in image.config["Env"]


def test_infiniband_and_numa_libraries_load(image):
    names = ["libibverbs.so.1", "libmlx5.so.1", "librdmacm.so.1", "libnuma.so.1"]
    load = f"import ctypes; print(len([*map(ctypes.CDLL, {names})]))"
    assert python(image, load) == "4"
    assert image.run("sh", "-c", "command -v numactl") == "/usr/bin/numactl"


def test_audio_is_decoded(image, request):
    if request.config.getoption("release") == "0.3.3":
        pytest.skip("0.3.3 takes no audio")
    assert python(image, AUDIO) == "16000 16000"


def test_any_user_in_group_0_has_a_name_and_a_cache(image):
    write = "import getpass, os; os.mkdir('.cache/x'); print(getpass.getuser())"
    assert python(image, write, user="54321:0") == "vllm"


def test_a_base_with_a_compiler_needs_no_apt_and_keeps_its_paths(image, work):
    """Builds the steps before the dependencies. The image stands in for the base."""
    context = work / "own-base"
    context.mkdir()
    (context / "base").write_text(
        f"FROM {image.name}\nUSER 0\nRUN userdel vllm && mv /home/vllm /home/old && "
        "rm /usr/bin/apt-get /usr/bin/apt-cache /usr/bin/numactl\nWORKDIR /\n"
        "ENV PATH=/own/bin:/usr/sbin:/usr/bin LD_LIBRARY_PATH=/own/lib\n"
    )
    steps = (REPO / "Containerfile").read_text().partition("\n# The dependencies.")[0]
    (context / "on-base").write_text(steps)
    for name, options in (("base", []), ("on-base", ["--build-arg=BASE_IMAGE=base"])):
        options += ["--quiet", "--format=docker", f"--file={context / name}"]
        image.builder.buildah("build", *options, f"--tag={name}", context)
    env = dict(v.split("=", 1) for v in Image(image.builder, "on-base").config["Env"])
    assert env["LD_LIBRARY_PATH"] == "/own/lib:/usr/local/nvidia/lib64"
    assert env["PATH"].startswith("/opt/vllm/bin:/own/bin:")
    assert "CUDA_HOME" not in env


@pytest.mark.nvcc
class TestTheToolkit:
    def test_vllm_finds_it_unless_told_not_to(self, image):
        assert python(image, FOUND) == "True /opt/vllm/cuda/bin/nvcc"
        assert python(image, FOUND, CUDA_HOME="/none") == "False None"

    def test_triton_finds_the_driver_and_not_the_stub(self, image, gke):
        show = "import triton.backends.nvidia.driver as d; print(*d.libcuda_dirs())"
        assert python(image, show, shared=gke) == "/usr/local/nvidia/lib64"

    def test_what_it_links_calls_the_hosts_driver(self, image, gke):
        script = (
            'echo "$1" > a.cu && nvcc a.cu -arch=sm_90 -shared -Xcompiler=-fPIC '
            '-Xlinker=--as-needed -lcuda -lcublasLt -lnvrtc -o a.so && python -c "$2"'
        )
        call = "import ctypes, torch; a = ctypes.CDLL('./a.so')\n"
        call += "print(a.driver(), a.libraries())"
        assert image.run("sh", "-c", script, "-", CALLS, call, shared=gke) == "100 1"

    def test_flashinfer_builds_and_loads_its_sampler(self, image, gke):
        assert python(image, SAMPLER, shared=gke, **HOPPER) == "True"

    def test_it_compiles_a_kernel_of_deepgemm(self, image):
        script = (
            'echo "$1" > a.cu && nvcc a.cu --cubin -arch=sm_90a -std=c++20 -O3 -w '
            "--expt-relaxed-constexpr --expt-extended-lambda -I /opt/vllm/lib/python3*"
            "/site-packages/vllm/third_party/deep_gemm/include "
            "&& cuobjdump -sass a.cubin"
        )
        assert "GMMA" in image.run("sh", "-c", script, "-", FP8_GEMM)

    @pytest.mark.parametrize(
        ("broken", "says"), [("nvcc", "the base's"), ("gcc", "go without FlashInfer")]
    )
    def test_it_is_left_out_beside_another_or_if_it_fails(self, image, broken, says):
        script = (
            f"mkdir own && ln -s /bin/false own/{broken} && "
            f"PATH=$PWD/own:/opt/vllm/bin:/usr/bin {STEP} && test ! -e toolkit"
        )
        assert says in image.run("sh", "-c", script)
