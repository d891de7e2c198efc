"""TRL's own `GRPOTrainer`, and the recipes of docs/trainers.md that use it."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from recipes import recipe
from wheel_kind import ON_GPU

NEW_EOS = 1000
EXACT = {"dtype": "float32"}
"""Left to itself, vLLM runs a float32 model in 16 bits, which moves the ratio."""
SMALL = {
    "vllm_gpu_memory_utilization": 0.1,
    "vllm_max_model_length": 96,
    "use_cpu": not ON_GPU,
    "bf16": False,
    "max_steps": 2,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
}


def run_apart(folder, function, *args):
    """What a function of this file returns in a process of its own, as TRL needs."""
    from engines import free_port

    env = os.environ | {"TORCHDYNAMO_DISABLE": "1", "TORCH_COMPILE_DISABLE": "1"}
    env |= {"HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1"}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, __file__, function.__name__, *args]
    subprocess.run(command, env=env, check=True, cwd=folder)
    return json.loads((folder / "report.json").read_text())


def assert_it_learned_on_policy(report):
    assert len(report["gradients"]) == 2 and min(report["gradients"]) > 0.01
    assert len(report["ratios"]) == 4
    assert all(0.98 < ratio < 1.02 for ratio in report["ratios"]), report["ratios"]


@pytest.mark.parametrize(
    "rows", ["kept", pytest.param("resized", marks=pytest.mark.once)]
)
def test_a_run_learns_a_token_that_its_script_adds(checkpoint, tmp_path, rows):
    """TRL sends weights, and never a tokenizer."""
    # Untouched padding rows are loud, so they would be sampled if they were unmasked.
    report = run_apart(tmp_path, train_a_new_eos, checkpoint(1024, 1024, 1000), rows)
    first, second = report["rollouts"]
    assert max(map(max, first)) == NEW_EOS
    for rollouts in (first, second):
        assert sum(ids[-1] == NEW_EOS for ids in rollouts) >= len(rollouts) // 2
    assert len(report["gradients"]) == 2 and min(report["gradients"]) > 0.01
    if rows == "resized":  # The rows that the trainer lacks are zeros in the engine.
        assert report["masked"] == list(range(NEW_EOS + 1, 1024))
        assert_it_learned_on_policy(report)


@pytest.fixture(scope="module")
def grown(checkpoint, tmp_path_factory):
    """A model without padding, after the recipe has added two tokens."""
    folder = tmp_path_factory.mktemp("recipes")
    names = {"model": checkpoint(1000, 1000, 1000)}
    with contextlib.chdir(folder):
        exec(recipe("Added tokens"), names)
    return str(folder / names["model"])


@pytest.fixture(scope="module")
def trainers_server(grown, tmp_path_factory):
    from engines import serve

    words = shlex.split(recipe("TRL, with a server", "sh").replace("\\\n", ""))
    start = words.index("vllm")
    with pytest.MonkeyPatch.context() as patch:
        for word in words[:start]:
            patch.setenv(*word.split("="))
        log = tmp_path_factory.mktemp("server") / "log"
        with serve(grown, log, *words[start + 3 :], "--lora-dtype=bfloat16") as server:
            yield server


def assert_constrained(report):
    for ids in (ids for step in report["rollouts"] for ids in step):
        assert ids[-2] == 1001, ids  # An added token.
    assert_it_learned_on_policy(report)


@pytest.mark.once
def test_the_colocated_recipes(grown, tmp_path):
    titles = ["TRL, colocated", "A constraint"]
    plain, constrained = run_apart(tmp_path, follow_recipes, grown, "", *titles)
    assert_it_learned_on_policy(plain)
    assert_constrained(constrained)
    assert constrained["steps"] < len(constrained["rollouts"][0][0])  # It has jumped.


@pytest.mark.once
def test_the_recipe_with_a_server(grown, trainers_server, tmp_path):
    address = trainers_server.http.base_url.netloc.decode()
    before = trainers_server.metric("jump_forward_tokens_total")
    title = "TRL, with a server"
    (report,) = run_apart(tmp_path, follow_recipes, grown, address, title)
    assert_constrained(report)
    assert trainers_server.metric("jump_forward_tokens_total") > before


@pytest.mark.once
@pytest.mark.parametrize("stream", [False, True])
def test_that_server_gives_jumped_tokens_logprobs(trainers_server, stream):
    from routes import CHAT, COMPLETIONS, TOKENS, send, streamed_choices

    def choices(route, **fields):
        asked = {"structured_outputs": {"regex": "[A-H]QRS[A-H]"}, "max_tokens": 5}
        fields |= asked | {"top_k": 8}
        fields = {"sampling_params": fields} if route == TOKENS else fields
        status, text = send(trainers_server, route, fields | {"stream": stream})
        assert status == 200, text
        parts = streamed_choices(text) if stream else json.loads(text)["choices"]
        parts = [part for part in parts if part["logprobs"]]
        positions = [part.get("jumped_positions") for part in parts]
        assert positions == ([None, [0], [0], [0], None] if stream else [[1, 2, 3]])
        return parts

    parts = choices(COMPLETIONS, logprobs=2)
    tops = [top for part in parts for top in part["logprobs"]["top_logprobs"]]
    assert [sorted(top.values()) for top in tops[1:4]] == [[-9999, 0]] * 3
    parts = choices(CHAT, logprobs=True, top_logprobs=2)
    steps = [step for part in parts for step in part["logprobs"]["content"]]
    assert [step["logprob"] == 0 for step in steps] == [0, 1, 1, 1, 0]
    assert [top["logprob"] for top in steps[1]["top_logprobs"]] == [0, -9999]
    parts = choices(TOKENS, logprobs=0)
    ids = [i for part in parts for i in part["token_ids"]]
    masks = [mask for part in parts for mask in part["sampling_mask"]]
    assert masks[1:4] == [[i] for i in ids[1:4]] and len(masks[4]) == 8


def with_new_eos(base, resize):
    """The model and its tokenizer, after a script has added an EOS and trained it."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    model = AutoModelForCausalLM.from_pretrained(base)
    if resize:
        model.resize_token_embeddings(len(tokenizer))

    torch.manual_seed(0)
    prompt = torch.tensor([tokenizer.encode("bada")] * 64)
    ids = torch.cat([prompt, torch.randint(3, 1000, (64, 2))], 1)
    with torch.no_grad():
        hidden = model.model(ids).last_hidden_state[:, -3:].flatten(0, 1)
        others = model.lm_head(hidden)[:, :NEW_EOS].logsumexp(-1, keepdim=True)
        # Only the new row is fitted: the token gets about half of the probability.
        model.lm_head.weight[NEW_EOS] = torch.linalg.lstsq(hidden, others).solution.T
    return model, tokenizer


def train_a_new_eos(base, rows):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def brevity(completion_ids, **_):
        rollouts.append(completion_ids)
        return [-len(ids) for ids in completion_ids]

    set_trls_engine(**EXACT if rows == "resized" else {})
    rollouts = []
    model, tokenizer = with_new_eos(base, rows == "resized")
    config = GRPOConfig(
        "run", use_vllm=True, vllm_mode="colocate", max_completion_length=4, **SMALL
    )
    prompts = Dataset.from_dict({"prompt": ["bada"] * 8})
    trainer = GRPOTrainer(model, brevity, config, prompts, processing_class=tokenizer)
    trainer.train()
    masked = trainer.vllm_generation.llm.get_masked_token_ids()
    return report_of(trainer, rollouts) | {"masked": masked}


def follow_recipes(model, address, *titles):
    """A report for each. The rate is high, so that stale weights spoil the ratio."""
    import trl
    from datasets import Dataset

    def reward(completion_ids, **_):
        rollouts.append(completion_ids)
        return list(map(float, range(len(completion_ids))))

    set_trls_engine(**EXACT, kv_cache_memory_bytes=1 << 24)  # Room for two engines.
    options = {"max_completion_length": 64, "learning_rate": 1e-3}
    trl.GRPOConfig = partial(trl.GRPOConfig, **SMALL, **options)
    dataset, reports = Dataset.from_dict({"prompt": ["bada"] * 8}), []
    for title in titles:
        rollouts, names = [], {"model": model, "reward": reward, "dataset": dataset}
        exec(recipe(title).replace("127.0.0.1:8000", address), names)
        reports.append(report_of(names["trainer"], rollouts))
        if not address:
            core = names["trainer"].vllm_generation.llm.llm_engine.engine_core
            reports[-1]["steps"] = core.engine_core.num_executed_steps
    return reports


def report_of(trainer, rollouts):
    steps = [step for step in trainer.state.log_history if "grad_norm" in step]
    names = [f"sampling/raw_importance_sampling_ratio/{end}" for end in ("min", "max")]
    return {
        "rollouts": rollouts,
        "gradients": [step["grad_norm"] for step in steps],
        "ratios": [step[name] for step in steps for name in names],
    }


def set_trls_engine(**options):
    from trl.generation import vllm_generation

    if os.environ["TRITON_INTERPRET"] == "1":
        # These skip upstream's warm-up. It samples from uninitialized memory, and the
        # interpreter raises if that holds NaN.
        options |= {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 24}
    vllm_generation.LLM = partial(vllm_generation.LLM, **options)


if __name__ == "__main__":
    Path("report.json").write_text(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
