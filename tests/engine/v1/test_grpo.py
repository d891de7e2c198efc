"""TRL's own `GRPOTrainer`. It sends weights, and never a tokenizer."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from wheel_kind import ON_GPU

NEW_EOS = 1000


@pytest.mark.parametrize(
    "rows", ["kept", pytest.param("resized", marks=pytest.mark.once)]
)
def test_a_run_learns_a_token_that_its_script_adds(checkpoint, tmp_path, rows):
    from engines import free_port

    # Untouched padding rows are loud, so they would be sampled if they were unmasked.
    base = checkpoint(1024, 1024, 1000)
    env = os.environ | {"TORCHDYNAMO_DISABLE": "1", "TORCH_COMPILE_DISABLE": "1"}
    env |= {"HF_HUB_OFFLINE": "1"}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, "-P", __file__, base, rows, tmp_path]
    subprocess.run(command, env=env, check=True, cwd=tmp_path)

    report = json.loads((tmp_path / "report.json").read_text())
    first, second = report["rollouts"]
    assert max(map(max, first)) == NEW_EOS
    for rollouts in (first, second):
        assert sum(ids[-1] == NEW_EOS for ids in rollouts) >= len(rollouts) // 2
    assert len(report["gradients"]) == 2 and min(report["gradients"]) > 0.01
    if rows == "resized":  # The rows that the trainer lacks are zeros in the engine.
        assert report["masked"] == list(range(NEW_EOS + 1, 1024))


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


def train(base, rows, folder):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer
    from trl.generation import vllm_generation

    if os.environ["TRITON_INTERPRET"] == "1":
        # These skip upstream's warm-up. It samples from uninitialized memory, and the
        # interpreter raises if that holds NaN.
        vllm_generation.LLM = partial(
            vllm_generation.LLM, enforce_eager=True, kv_cache_memory_bytes=1 << 24
        )

    def brevity(completion_ids, **_):
        rollouts.append(completion_ids)
        return [-len(ids) for ids in completion_ids]

    rollouts = []
    model, tokenizer = with_new_eos(base, rows == "resized")
    config = GRPOConfig(
        folder,
        use_vllm=True,
        vllm_mode="colocate",
        vllm_gpu_memory_utilization=0.1,
        vllm_max_model_length=64,
        use_cpu=not ON_GPU,
        bf16=False,
        max_steps=2,
        max_completion_length=4,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    prompts = Dataset.from_dict({"prompt": ["bada"] * 8})
    trainer = GRPOTrainer(model, brevity, config, prompts, processing_class=tokenizer)
    trainer.train()
    log = trainer.state.log_history
    report = {
        "rollouts": rollouts,
        "gradients": [step["grad_norm"] for step in log if "grad_norm" in step],
        "masked": trainer.vllm_generation.llm.get_masked_token_ids(),
    }
    Path(folder, "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    train(*sys.argv[1:])
