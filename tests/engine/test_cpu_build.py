import importlib.metadata
import platform
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

import vllm
from checkpoints import make_weights, reference_greedy, save_architecture
from engines import PROMPT, V1, engine, greedy


@pytest.fixture(scope="module")
def plain(checkpoint):
    return checkpoint(1000, 1000, 1000)


@pytest.mark.once
def test_the_installed_wheel_is_under_test():
    assert Path(vllm.__file__).is_relative_to(sysconfig.get_path("platlib"))
    assert vllm.__version__ == importlib.metadata.version("vllm")
    assert vllm.__version__.endswith(".cpu")


@pytest.mark.once
def test_the_index_alone_meets_its_requirements():
    requirements = [Requirement(line) for line in importlib.metadata.requires("vllm")]
    needed = [
        r for r in requirements if not r.marker or r.marker.evaluate({"extra": ""})
    ]
    assert "torch" in {requirement.name for requirement in needed}
    for requirement in needed:
        assert not requirement.url and "+" not in str(requirement.specifier)
        installed = importlib.metadata.version(requirement.name)
        assert requirement.specifier.contains(installed, prereleases=True), requirement


@pytest.mark.once
@pytest.mark.v1
def test_kernels_need_no_avx512_and_no_system_library():
    (library,) = Path(vllm.__file__).parent.glob("_C*.so")
    headers = subprocess.check_output(["objdump", "-p", library], text=True)
    assert "libtorch_cpu.so" in headers
    assert not any(name in headers for name in ("libnuma", "libcud", "RUNPATH"))
    if platform.machine() == "x86_64":
        code = subprocess.check_output(["objdump", "-d", library], text=True)
        assert "%ymm" in code and "%zmm" not in code


def test_greedy_tokens_equal_transformers(plain, runner):
    with engine(plain) as llm:
        if V1:
            (used,) = llm.collective_rpc(lambda worker: type(worker.model_runner))
            names = [cls.__name__ for cls in used.__mro__]
            assert ("GPUModelRunner" in names) == (runner == "gpu")
        assert greedy(llm) == reference_greedy(make_weights(1000), PROMPT, 8)


@pytest.mark.once
@pytest.mark.v1
def test_a_host_with_amx_gets_no_amx_kernel(plain, monkeypatch):
    with engine(plain, dtype="bfloat16") as llm:
        expected = greedy(llm)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    with engine(plain, dtype="bfloat16") as llm:
        assert greedy(llm) == expected


@pytest.mark.v0
@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"quantization": "awq"}, "quantization"),
        ({"enable_lora": True}, "LoRA"),
        ({"dtype": "float16"}, "float16"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "the FP8 KV cache"),
    ],
)
def test_what_it_lacks_is_refused_by_name(plain, options, name):
    with (
        pytest.raises(NotImplementedError, match=f"does not support {name}"),
        engine(plain, **options),
    ):
        pass


@pytest.mark.v0
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mistral", {"num_key_value_heads": 1, "sliding_window": 16}),
        ("bloom", {}),
        ("gptj", {"rotary_dim": 32}),
    ],
)
def test_other_kinds_of_attention(tmp_path, model_type, settings):
    model = save_architecture(tmp_path, model_type, **settings)
    with engine(str(tmp_path)) as llm:
        ids = greedy(llm, count=40)
    if "sliding_window" in settings:  # transformers 4.39 attends to one token more.
        model.config.sliding_window -= 1
    logits = model(torch.tensor([PROMPT + ids[:-1]])).logits[0, len(PROMPT) - 1 :]
    assert ids == logits.argmax(-1).tolist()
