"""Engine tests run on the installed wheel, once per model runner: see `make test`."""

import contextlib
import logging
import os
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import shortcuts
from wheel_kind import ON_GPU

SHARED_HELPERS = Path(__file__).parents[2] / "scripts" / "inside"


def has_module(name):
    """Whether the installed vLLM has it. Importing vLLM here would be too early."""
    path = Path(find_spec("vllm").origin).parents[1] / name.replace(".", "/")
    return path.is_dir() or path.with_suffix(".py").exists()


def other_engine(config):
    """Tests in the folder, or with the marker, of this name are left out."""
    return "v0" if config.getoption("engine") == "v1" else "v1"


def is_rays_release():
    """Whether the installed Ray's `llm` extra requires this release of vLLM."""
    return any(
        wanted.name == "vllm" and metadata.version("vllm") in wanted.specifier
        for wanted in map(Requirement, metadata.requires("ray"))
    )


def count_gpus():
    import torch

    return torch.cuda.device_count()


def is_for_other_releases(item):
    release = Version(Version(metadata.version("vllm")).base_version)
    since, until = map(item.get_closest_marker, ("since", "until"))
    return (since and release < Version(since.args[0])) or (
        until and release > Version(until.args[0])
    )


def pytest_addoption(parser):
    parser.addoption(
        "--runner",
        choices=["gpu"] if ON_GPU else ["cpu", "gpu"],
        default="gpu" if ON_GPU else "cpu",
        help="on the CPU wheel, Triton's interpreter runs the GPU model runner",
    )
    parser.addoption(
        "--engine",
        choices=["v0", "v1"],
        default="v1" if has_module("vllm.v1") else "v0",
        help="the pin's `engine`, which says whose tests run",
    )
    parser.addoption("--stock", help="a folder in which stock vLLM is installed")
    parser.addoption("--storm-requests", type=int, help="for test_request_storm.py")
    parser.addoption("--storm-report", help="where that test writes its figures")


def pytest_configure(config):
    for marker in (
        "once: does not depend on the model runner, so only the CPU runner runs it",
        "gpu_runner: needs a feature that only the GPU model runner has",
        "two_ranks: on the CUDA wheel, needs two GPUs",
        "v0: only for the V0 engine (0.3.3)",
        "v1: only for the V1 engine",
        "since(release): needs what upstream has only from that release on",
        "until(release): needs what upstream has only up to that release",
    ):
        config.addinivalue_line("markers", marker)
    # vLLM reads these at import, so test modules are collected after this.
    os.environ.update(
        TRITON_INTERPRET=str(int(config.getoption("runner") == "gpu" and not ON_GPU)),
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        OMP_NUM_THREADS="1",
        TOKENIZERS_PARALLELISM="false",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
        GLOO_SOCKET_IFNAME="lo",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        VLLM_MAX_SPEC_COMPILE_SECONDS="3",  # So that no test waits for 30.
        # Workers import the tests' helpers.
        PYTHONPATH=f"{Path(__file__).parent}:{SHARED_HELPERS}",
    )
    if ON_GPU:
        os.environ.update(
            # A step that waits for the GPU raises, unless its code allows that.
            VLLM_GPU_SYNC_CHECK="error",
            # Outputs are compared with transformers', so float32 must not be rounded.
            TRITON_F32_DEFAULT="ieee",
        )
    if config.getoption("engine") == "v1":
        shortcuts.take_all()
    if ON_GPU and not count_gpus():
        raise pytest.UsageError("PyTorch sees no GPU. Omit DEVICE=cuda.")


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "test_ray_llm.py" and not is_rays_release():
        return True
    return collection_path == Path(__file__).with_name(other_engine(config)) or None


def pytest_collection_modifyitems(config, items):
    for item in items:
        if not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(600))
        if ON_GPU and item.get_closest_marker("two_ranks") and count_gpus() < 2:
            item.add_marker(pytest.mark.skip("It needs two GPUs."))
    elsewhere = "once" if config.getoption("runner") == "gpu" else "gpu_runner"
    others = [
        item
        for item in items
        if any(map(item.get_closest_marker, (elsewhere, other_engine(config))))
        or is_for_other_releases(item)
    ]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if item not in others]


@pytest.fixture(scope="session")
def runner(request):
    return request.config.getoption("runner")


@pytest.fixture(scope="session")
def stock_python(request):
    """The command of a Python that imports stock vLLM instead of the patched one."""
    folder = request.config.getoption("stock")
    assert folder, "Pass --stock, or run `make test`."
    return ["env", f"PYTHONPATH={folder}:{SHARED_HELPERS}", sys.executable]


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Makes a tiny model's folder; equal arguments give the same folder."""
    from checkpoints import save_checkpoint

    made = {}

    def make(*args, **kwargs):
        key = repr((args, sorted(kwargs.items())))
        if key not in made:
            made[key] = str(tmp_path_factory.mktemp("model"))
            save_checkpoint(made[key], *args, **kwargs)
        return made[key]

    return make


@pytest.fixture(scope="session")
def padded(checkpoint):
    return checkpoint(1032, 1032, 1000)


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    """The folder of a model that reasons and calls a tool."""
    from thinking import save_thinker

    folder = tmp_path_factory.mktemp("thinker")
    save_thinker(folder)
    return str(folder)


@pytest.fixture(scope="session")
def server(checkpoint, tmp_path_factory, pytestconfig):
    """One server for all tests. Its model has 1,032 rows, and 1,000 tokens."""
    from engines import serve
    from processors import FAULTY, RECORDER, SCANNER

    log = tmp_path_factory.mktemp("server") / "log"
    # `make prove` and `make stage` run it on a part of the series.
    listed = ["--allowed-logits-processors", RECORDER, FAULTY, SCANNER]
    flags = listed if has_module("vllm.logits_specs") else []
    config = 1000 if has_module("vllm.vocab.rows") else 1032
    with serve(checkpoint(config, 1032, 1000), log, *flags) as server:
        yield server
    if pytestconfig.getoption("engine") == "v1":
        assert server.process.returncode == 0, "A requested shutdown is no failure."


@pytest.fixture(scope="session")
def full_server(padded, runner, tmp_path_factory):
    """The same model with adapters, tools, embeddings, jumps and a worker of its own.

    Upstream's grammars get 4 s to compile, so that no test waits for 30. On the CPU
    model runner and on a GPU it starts as users' servers do: by spawn, and with
    `torch.compile`.
    """
    from engines import serve
    from processors import FAULTY

    flags = ["--enable-lora", "--lora-dtype=bfloat16", "--max-lora-rank=8"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    flags += ["--distributed-executor-backend=mp"]
    if runner == "gpu":  # The other has no way to take them.
        flags += ["--enable-prompt-embeds"]
    flags += [f"--allowed-logits-processors={FAULTY}", "--enable-scale-out"]
    if has_module("vllm.constraints.v1.core.jump_start"):
        flags += ["--jump-forward"]
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
        patch.setenv("VLLM_MAX_GRAMMAR_COMPILE_SECONDS", "4")
        log = tmp_path_factory.mktemp("server") / "log"
        started = serve(padded, log, *flags, as_users_do=runner == "cpu" or ON_GPU)
        server = stack.enter_context(started)
        patch.undo()
        yield server


@pytest.fixture
def log(monkeypatch):
    """Gives this process's log messages that contain a text.

    A handler or a record factory would not do: starting an engine sets its own.
    """
    make_record, records = logging.Logger.makeRecord, []

    def keep(*args, **kwargs):
        records.append(make_record(*args, **kwargs))
        return records[-1]

    monkeypatch.setattr(logging.Logger, "makeRecord", keep)
    return lambda text: [r.getMessage() for r in records if text in r.getMessage()]
