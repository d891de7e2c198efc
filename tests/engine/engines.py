"""Starts real engines: in this process, or as a server on loopback."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import httpx
import openai
import psutil
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

import vllm
from forks import Script
from servers import free_port
from shortcuts import skip_modules_in_collections
from vllm import LLM, SamplingParams
from vllm.engine.arg_utils import EngineArgs
from wheel_kind import ON_GPU

RELEASE = vllm.__version__.partition("+")[0]
V1 = find_spec("vllm.v1") is not None
if V1:
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.exceptions import VLLMValidationError as Refusal

    EAGER = {"enforce_eager": True}
    GRAPHS = {
        "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
        "gpu_memory_utilization": 0.05,  # Engines share the GPU.
    }
    SMALL = (GRAPHS if ON_GPU else EAGER) | {
        "dtype": "float32",
        "kv_cache_memory_bytes": 64 << 20,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 256,
        "kernel_config": {"enable_jit_warmup": False},
    }
    SERVE = [Path(sys.executable).with_name("vllm"), "serve"]
    SERVE += ["--gpu-memory-utilization=0.05" if ON_GPU else "--enforce-eager"]
    SERVE += [f"--kv-cache-memory-bytes={64 << 20}", "--max-num-seqs=8"]
    SERVE += ["--max-num-batched-tokens=256"]
else:
    from vllm.model_executor.parallel_utils.parallel_state import destroy_model_parallel

    Refusal = ValueError
    SMALL = {"num_gpu_blocks_override": 2048, "swap_space": 1, "max_num_seqs": 64}
    SERVE = [sys.executable, "-Pm", "vllm.entrypoints.openai.api_server"]
    SERVE += ["--swap-space=1", "--max-num-seqs=8"]

    def cleanup_dist_env_and_memory():
        destroy_model_parallel()
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


PROMPT = [1, 300, 400, 500, 600]
BIAS_WITH_DRAFTS = RELEASE != "0.34.0"
"""Whether upstream takes `logit_bias` under speculation."""
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}


@contextlib.contextmanager
def engine(model, **options):
    quiet = {"use_tqdm_on_load": False} if V1 else {}
    if V1:
        skip_modules_in_collections()
    try:
        llm = LLM(model, **SMALL | quiet | options)
        try:
            yield llm
        finally:
            if V1:
                llm.llm_engine.engine_core.shutdown()
    finally:
        cleanup_dist_env_and_memory()


def engine_config(model, **options):
    """All that is decided before weights are loaded. V0 decides in its engine."""
    if not V1:
        with engine(model, **options) as llm:
            return llm.llm_engine
    return EngineArgs(model, **SMALL | options).create_engine_config()


@contextlib.contextmanager
def ray_cluster():
    import ray

    with tempfile.TemporaryDirectory() as home:
        try:
            with mock.patch.dict(os.environ, HOME=home_for_ray(Path(home))):
                ray.init(
                    num_cpus=2,
                    num_gpus=2,
                    include_dashboard=False,
                    _node_ip_address="127.0.0.1",
                    object_store_memory=100 << 20,
                )
            yield
        finally:
            ray.shutdown()


def home_for_ray(folder):
    """The folder as a HOME in which Ray stays on loopback.

    Without this file, Ray asks clouds' metadata addresses, even with statistics off.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return str(folder)


def answer(llm, prompts, params):
    """A result for each prompt of ids, with the parameters at its position."""
    if V1:
        return llm.generate(prompts, params, use_tqdm=False)
    for prompt, own in zip(prompts, params, strict=True):
        llm._add_request(None, own, prompt)
    return llm._run_engine(use_tqdm=False)


def generate(llm, prompt=PROMPT, **params):
    """The completions of one prompt."""
    params = SamplingParams(**{"max_tokens": 8, "ignore_eos": True} | params)
    return answer(llm, [prompt], [params])[0].outputs


def run_together(llm, *requests):
    """Each request is (prompt, options). Returns the completions of each."""
    defaults = {"max_tokens": 6, "temperature": 0}
    params = [SamplingParams(**defaults | options) for _, options in requests]
    results = answer(llm, [prompt for prompt, _ in requests], params)
    return [result.outputs for result in results]


def greedy(llm, prompt=PROMPT, count=8, **params):
    (output,) = generate(llm, prompt, temperature=0, max_tokens=count, **params)
    return list(output.token_ids)


def sampled_ids(llm, **params):
    """The ids of 8 seeded random completions."""
    outputs = generate(llm, **{"n": 8, "seed": 1, "temperature": 1.0} | params)
    return {i for output in outputs for i in output.token_ids}


def metric(llm, name):
    """A counter of an engine that was started with `disable_log_stats=False`."""
    return next(m.value for m in llm.get_metrics() if m.name == f"vllm:{name}")


def model_runner(llm):
    """That of an engine in this process."""
    return llm.collective_rpc(lambda worker: worker.model_runner)[0]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.05)


class Server:
    def __init__(self, url, process, log):
        self.process, self.log = process, log
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0)

    def family(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def trial_processes(self):
        """Those in which new constraints are compiled."""
        found = []
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                if "trial_start.py" in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def metric(self, metric, /, **labels):
        """The sum of its series that have these labels."""
        text = self.http.get("/metrics", follow_redirects=True).text
        return sum(
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == f"vllm:{metric}"
            and labels.items() <= sample.labels.items()
        )

    def wait_until_idle(self):
        names = ("num_requests_running", "num_requests_waiting")
        assert all(name in self.http.get("/metrics").text for name in names)
        wait_until(lambda: not any(map(self.metric, names)))

    def complete(self, prompt=PROMPT, **body):
        body = {"model": "tiny", "prompt": prompt, "max_tokens": 4} | body
        return self.http.post("/v1/completions", json=body)


@contextlib.contextmanager
def serve(model, log, *flags, as_users_do=False):
    """A running `Server`. `as_users_do` starts it without the tests' shortcuts."""
    port = free_port()
    command = [*SERVE[:2], model, *SERVE[2:]] if V1 else [*SERVE, f"--model={model}"]
    command += ["--host=127.0.0.1", f"--port={port}", "--served-model-name=tiny"]
    command += ["--dtype=float32", *flags]
    if V1 and not as_users_do:
        if ON_GPU:
            command += ["--compilation-config", json.dumps(SMALL["compilation_config"])]
        process = Script(command, log, log)
    else:
        with log.open("w") as out:
            process = subprocess.Popen(command, stdout=out, stderr=out)
    try:
        server = Server(f"http://127.0.0.1:{port}", process, log)
        while not _healthy(server):
            if process.poll() is not None:
                pytest.fail(f"The server ended:\n{log.read_text()[-5000:]}")
            time.sleep(0.2)
        yield server
    finally:
        stop(process)


def run_command(command):
    """The `CompletedProcess` of a `vllm` command, with its output as text.

    On V1 it is spared its imports, so variables that those read have no effect.
    """
    if not V1:
        return subprocess.run(command, capture_output=True, text=True)
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        process = Script(command, *outputs)
        try:
            status = process.wait(300)
        finally:
            stop(process)
        texts = (output.read_text() for output in outputs)
        return subprocess.CompletedProcess(command, status, *texts)


def _healthy(server):
    with contextlib.suppress(httpx.TransportError):
        return server.http.get("/health").is_success


def stop(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [psutil.Process(process.pid)]
        family += family[0].children(recursive=True)
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        for survivor in psutil.wait_procs(family, timeout=5)[1]:
            survivor.kill()
