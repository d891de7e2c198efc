"""An adapter that cannot be loaded fails its own requests, with the cause."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from adapters import (
    HEAD_IS_OPTIONAL,
    LAYERS,
    LONG_PROMPT,
    LORA,
    copy_adapter,
    run_across,
    save_adapter,
)
from bystander import streaming_bystander
from engines import engine
from routes import COMPLETIONS, send
from vllm import SamplingParams


def edit_config(folder, **changes):
    path = Path(folder, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def widen(folder):
    """It loads, and fails only when it is copied into the model's slot."""
    path = Path(folder, "adapter_model.safetensors")
    tensors = load_file(path)
    save_file({k: t.repeat(1, 2) if "_A" in k else t for k, t in tensors.items()}, path)


BREAKAGES = {
    "modules_to_save": lambda f: edit_config(f, modules_to_save=["norm"]),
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

        # It is unloaded under a running request, and its folder is gone.
        gone = save_adapter(tmp_path / "gone", model, **LAYERS)
        (right,) = run(llm, gone)

        def unload():
            shutil.rmtree(gone.lora_path)
            assert llm.llm_engine.remove_lora(gone.lora_int_id)

        before, failed = run_across(llm, gone, unload)
        assert before == right.token_ids[: len(before)]
        assert failed.finish_reason == "error" and "No adapter" in failed.stop_reason

        # A load that every rank refuses leaves no answer behind for the next one.
        with pytest.raises(Exception, match="No adapter found"):
            llm.llm_engine.add_lora(gone)
        kept = save_adapter(tmp_path / "kept", model, **LAYERS)
        assert run(llm, kept)[0].token_ids == right.token_ids

        # On the rank that does not report.
        llm.collective_rpc(lose_adapters, args=(int(layout.startswith("tensor")),))
        base, failed = run(llm, None, save_adapter(tmp_path / "a", model, **LAYERS))
        assert base.finish_reason == "length" and "ZeroDivision" in failed.stop_reason

        # Only one rank gets the new weights, so neither may keep what it has.
        copy_adapter(kept, tmp_path / "new", -1)
        changed = msgspec.structs.replace(
            kept, lora_path=str(tmp_path / "new"), load_inplace=True
        )
        assert "ZeroDivision" in run(llm, changed)[0].stop_reason
        assert kept.lora_int_id not in llm.llm_engine.list_loras()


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


def test_prompt_logprobs_beside_adapters(padded, tmp_path):
    """From 0.35.0 on, an engine that adapts the head refuses such requests."""
    targets = ["q_proj"] if HEAD_IS_OPTIONAL else ["lm_head"]
    one = save_adapter(tmp_path / "1", padded, targets=targets, init_lora_weights=False)
    adapters = [one, None, copy_adapter(one, tmp_path / "2", -1)]
    # The second step holds the end of one prompt, and the start of another.
    prompt = LONG_PROMPT[:20]
    options = {"max_loras": 2, "max_num_batched_tokens": 32, "dtype": "bfloat16"}
    asked = [SamplingParams(max_tokens=2, prompt_logprobs=0)] * 3
    asked += [
        SamplingParams(max_tokens=1, prompt_logprob_token_ids=[[i] for i in prompt[1:]])
    ]
    adapters += [one]
    with engine(padded, enable_lora=True, **options) as llm:
        *results, by_ids = llm.generate([prompt] * 4, asked, lora_request=adapters)

    found = [
        [
            each[i].logprob
            for i, each in zip(prompt[1:], result.prompt_logprobs[1:], strict=True)
        ]
        for result in results
    ]
    found.append([float(row[0]) for row in by_ids.prompt_token_id_logprobs])
    for adapter, logprobs in zip(adapters, found, strict=True):
        reference = AutoModelForCausalLM.from_pretrained(padded)
        if adapter:
            reference = PeftModel.from_pretrained(reference, adapter.lora_path)
        scores = reference(torch.tensor([prompt])).logits[0].log_softmax(-1)
        right = [scores[at, i].item() for at, i in enumerate(prompt[1:])]
        assert logprobs == pytest.approx(right, rel=0.03)
