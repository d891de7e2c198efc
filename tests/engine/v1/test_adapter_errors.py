"""An adapter that cannot be loaded fails its own requests, with the cause."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest
import torch
from safetensors.torch import load_file, save_file

from adapters import HEAD_IS_OPTIONAL, LORA, save_adapter
from bystander import streaming_bystander
from engines import PROMPT, engine
from routes import COMPLETIONS, send
from scenarios import REFERENCE
from vllm import SamplingParams

LAYERS = {"targets": ("q_proj", "v_proj"), "init_lora_weights": False}
LONG_PROMPT = list(range(400, 470))
"""It fills blocks of the prefix cache."""


def edit_config(folder, **changes):
    path = Path(folder, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def widen(folder):
    """It loads, and fails only when it is copied into the model's slot."""
    path = Path(folder, "adapter_model.safetensors")
    tensors = load_file(path)
    save_file({k: t.repeat(1, 2) if "_A" in k else t for k, t in tensors.items()}, path)


BREAKAGES = {
    "modules_to_save": lambda f: edit_config(f, modules_to_save=["lm_head"]),
    "max_lora_rank": lambda f: edit_config(f, r=64),
    "No adapter found": shutil.rmtree,
    "SafetensorError": lambda f: Path(f, "adapter_model.safetensors").write_text("x"),
    "size": widen,
}


def run(llm, *adapters):
    """A completion for each adapter, from one batch."""
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=0)
    results = llm.generate(
        [LONG_PROMPT] * len(adapters),
        params,
        lora_request=list(adapters),
        use_tqdm=False,
    )
    return [result.outputs[0] for result in results]


def check_breakages(llm, model, tmp_path, causes):
    good = save_adapter(tmp_path / "good", model, **LAYERS)
    base, adapted = run(llm, None, good)
    assert base.token_ids != adapted.token_ids
    for number, cause in enumerate(causes):
        bad = save_adapter(tmp_path / str(number), model, **LAYERS)
        BREAKAGES[cause](bad.lora_path)
        before, failed, after = run(llm, None, bad, good)
        assert failed.finish_reason == "error" and not failed.token_ids
        assert bad.lora_name in failed.stop_reason and cause in failed.stop_reason
        assert (before.token_ids, after.token_ids) == (
            base.token_ids,
            adapted.token_ids,
        )

        # Mended, it must not meet the blocks that were computed without it.
        shutil.copytree(good.lora_path, bad.lora_path, dirs_exist_ok=True)
        (mended,) = run(llm, bad)
        assert mended.token_ids == adapted.token_ids
        assert mended.cumulative_logprob == pytest.approx(
            adapted.cumulative_logprob, abs=0.1
        )


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint(1000, 1000, 1000)


def test_an_adapter_that_cannot_load(model, tmp_path, runner):
    with engine(model, block_size=32, **LORA) as llm:
        causes = list(BREAKAGES) if runner == "cpu" else ["modules_to_save", "size"]
        check_breakages(llm, model, tmp_path, causes)

        # A failed reload leaves the adapter as it was for other requests.
        adapter = save_adapter(tmp_path / "reloaded", model, **LAYERS)
        (right,) = run(llm, adapter)
        BREAKAGES["SafetensorError"](adapter.lora_path)
        (failed,) = run(llm, msgspec.structs.replace(adapter, load_inplace=True))
        assert failed.finish_reason == "error"
        assert run(llm, adapter)[0].token_ids == right.token_ids


@pytest.mark.once
@pytest.mark.parametrize("layout", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_on_two_ranks(model, tmp_path, layout, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")

    def lose_adapters(worker, rank):
        if worker.rank == rank:
            worker.model_runner.lora_manager._load_adapter = lambda _: 1 / 0

    with engine(model, block_size=32, **LORA | {layout: 2}) as llm:
        check_breakages(llm, model, tmp_path, ["modules_to_save"])
        # On the rank that does not report.
        llm.collective_rpc(lose_adapters, args=(int(layout.startswith("tensor")),))
        base, failed = run(llm, None, save_adapter(tmp_path / "a", model, **LAYERS))
        assert base.finish_reason == "length" and "ZeroDivision" in failed.stop_reason


@pytest.mark.parametrize("cause", BREAKAGES)
def test_the_load_route(full_server, padded, tmp_path, cause):
    adapter = save_adapter(tmp_path / "adapter", padded, **LAYERS)
    BREAKAGES[cause](adapter.lora_path)
    body = {"lora_name": adapter.lora_name, "lora_path": adapter.lora_path}
    with streaming_bystander(full_server):
        answer = full_server.http.post("/v1/load_lora_adapter", json=body)
    assert answer.status_code == (404 if cause == "No adapter found" else 400)
    assert adapter.lora_name in answer.text
    assert cause in answer.text or cause == "SafetensorError"


def test_an_adapter_that_is_gone_when_it_is_needed_again(full_server, padded, tmp_path):
    """The server keeps one adapter at a time."""
    adapters = [save_adapter(tmp_path / name, padded, **LAYERS) for name in "ab"]
    for adapter in adapters:
        body = {"lora_name": adapter.lora_name, "lora_path": adapter.lora_path}
        full_server.http.post("/v1/load_lora_adapter", json=body).raise_for_status()
    shutil.rmtree(adapters[0].lora_path)
    with streaming_bystander(full_server):
        gone, there = (
            send(full_server, COMPLETIONS, {"model": adapter.lora_name, "n": 2})
            for adapter in adapters
        )
    assert gone[0] == 400 and "No adapter found" in gone[1] and there[0] == 200


def test_prompt_logprobs_beside_adapters(padded, tmp_path, log):
    def logprobs(*adapters):
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        prompts = [PROMPT] * len(adapters)
        results = llm.generate(prompts, params, lora_request=list(adapters))
        return [
            [each[token].logprob for token, each in zip(PROMPT[1:], found, strict=True)]
            for found in (result.prompt_logprobs[1:] for result in results)
        ]

    # It has just been made, so it changes nothing.
    idle = save_adapter(tmp_path / "idle", padded, targets=["q_proj"])
    scores = REFERENCE(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    right = [scores[at, token].item() for at, token in enumerate(PROMPT[1:])]
    with engine(padded, enable_lora=True, dtype="bfloat16") as llm:
        for found in logprobs(None, idle):
            assert found == pytest.approx(right, rel=0.03)
        if not HEAD_IS_OPTIONAL:
            assert not log("changes lm_head")
            logprobs(save_adapter(tmp_path / "head", padded))
            assert len(log("changes lm_head")) == 1
