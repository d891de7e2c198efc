"""No cache gives a request what other weights, or a stand-in, computed."""

import json
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace
from peft import LoraConfig, get_peft_model
from PIL import Image
from safetensors.torch import load_file
from transformers import Qwen2VLForConditionalGeneration

from adapters import (
    LAYERS,
    LONG_PROMPT,
    LORA,
    WEIGHTS,
    copy_adapter,
    run_across,
    save_adapter,
)
from engines import engine, model_runner
from vision import save_vision_model
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

OPTIONS = LORA | {"max_loras": 1, "block_size": 32}
"""Such an engine holds one adapter at a time."""


def run(llm, adapter, prompt=LONG_PROMPT, count=2):
    """The ids, and how many of the prompt's came from a cache."""
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    (result,) = llm.generate([prompt], params, lora_request=adapter, use_tqdm=False)
    assert result.outputs[0].finish_reason == "length", result.outputs[0].stop_reason
    return list(result.outputs[0].token_ids), result.num_cached_tokens


def on_disk(folder):
    return {
        "kv_transfer_config": {
            "kv_connector": "ExampleConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"shared_storage_path": str(folder)},
        },
        "enable_prefix_caching": False,
    }


@pytest.fixture(scope="module")
def old(padded, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("old"), padded, **LAYERS)


@pytest.fixture(scope="module")
def new(old, tmp_path_factory):
    return copy_adapter(old, tmp_path_factory.mktemp("new"), -1)


def by_the_flag(llm, adapter, _):
    return replace(adapter, load_inplace=True)


def by_a_load_in_place(llm, adapter, _):
    llm.llm_engine.add_lora(replace(adapter, load_inplace=True))
    return adapter


def by_a_removal(llm, adapter, _):
    llm.llm_engine.remove_lora(adapter.lora_int_id)
    return adapter


def by_a_new_id(llm, adapter, _):
    return replace(adapter, lora_int_id=adapter.lora_int_id + 10_000)


def by_an_eviction(llm, adapter, other):
    llm.llm_engine.add_lora(other)
    return adapter


def by_a_trainers_call(llm, adapter, _):
    llm.collective_rpc("remove_lora", args=(adapter.lora_int_id,))
    llm.collective_rpc("add_lora", args=(adapter,))
    return adapter


def on_one_runner(*reloads):
    return [pytest.param(reload, marks=pytest.mark.once) for reload in reloads]


class TestThePrefixCache:
    @pytest.fixture(scope="class")
    def llm(self, padded):
        with engine(padded, **OPTIONS, vocab_limit="tokenizer") as llm:
            yield llm

    @pytest.fixture(scope="class")
    def ids(self, llm, old, new):
        ids = {"old": run(llm, old)[0], "new": run(llm, new)[0]}
        assert ids["old"] != ids["new"]
        return ids

    @pytest.mark.parametrize(
        "reload",
        [
            by_the_flag,
            *on_one_runner(by_a_load_in_place, by_a_removal, by_a_new_id),
            *on_one_runner(by_an_eviction, by_a_trainers_call),
        ],
    )
    def test_new_weights_in_the_same_folder(self, llm, ids, old, new, tmp_path, reload):
        adapter = copy_adapter(old, tmp_path)
        assert run(llm, adapter) == (ids["old"], 0)
        copy_adapter(new, tmp_path)
        adapter = reload(llm, adapter, old)
        assert run(llm, adapter) == (ids["new"], 0)

        # Later requests lack the flag, and the same weights again keep their blocks.
        adapter = replace(adapter, load_inplace=False)
        assert run(llm, adapter) == (ids["new"], 64)
        copy_adapter(new, tmp_path)
        assert run(llm, reload(llm, adapter, old)) == (ids["new"], 64)

    @pytest.mark.once
    def test_a_changed_folder_counts_only_once_it_is_read(
        self, llm, ids, old, new, tmp_path
    ):
        adapter = copy_adapter(old, tmp_path / "adapter")
        run(llm, adapter)
        shutil.rmtree(adapter.lora_path)
        copy_adapter(new, adapter.lora_path)
        assert run(llm, adapter) == (ids["old"], 64)

    @pytest.mark.once
    def test_a_new_scale_in_the_config(self, llm, ids, old, tmp_path):
        adapter = copy_adapter(old, tmp_path)
        run(llm, adapter)
        config = tmp_path / "adapter_config.json"
        config.write_text(
            json.dumps(json.loads(config.read_text()) | {"lora_alpha": 1})
        )
        assert run(llm, by_the_flag(llm, adapter, None))[1] == 0

    @pytest.mark.parametrize(
        "reload", [by_a_load_in_place, *on_one_runner(by_an_eviction)]
    )
    def test_a_request_that_runs_meanwhile(self, llm, ids, old, new, tmp_path, reload):
        adapter = copy_adapter(old, tmp_path)

        def change():
            copy_adapter(new, tmp_path)
            reload(llm, adapter, old)

        before, output = run_across(llm, adapter, change, count=4)
        assert before == ids["old"][:1]
        assert output.token_ids[1:] == run(llm, new, LONG_PROMPT + before, 3)[0]
        assert run(llm, adapter) == (ids["new"], 64)
        copy_adapter(old, tmp_path)
        assert run(llm, reload(llm, adapter, old)) == (ids["old"], 64)

    @pytest.mark.once
    def test_the_flag_on_a_request_beside_a_running_one(
        self, llm, ids, old, new, tmp_path
    ):
        adapter, answers = copy_adapter(old, tmp_path), []

        def change():
            copy_adapter(new, tmp_path)
            params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True)
            prompt = {"prompt_token_ids": LONG_PROMPT}
            for name, own in enumerate([by_the_flag(llm, adapter, None), adapter]):
                llm.llm_engine.add_request(str(name), prompt, params, lora_request=own)
            while len(answers) < 2:
                answers.extend(r for r in llm.llm_engine.step() if r.finished)

        run_across(llm, adapter, change, count=8)
        assert [answer.outputs[0].token_ids for answer in answers] == [ids["new"]] * 2

    @pytest.mark.once
    @pytest.mark.since("0.35.0")
    def test_tensors_that_a_trainer_gives_to_the_workers(self, llm, ids, old, new):
        from vllm.lora.request import _TensorLoRARequest

        def give(source):
            folder = Path(source.lora_path)
            adapter = _TensorLoRARequest(
                "policy",
                5000,
                "policy",
                load_inplace=True,
                _lora_tensors=load_file(folder / WEIGHTS),
                _peft_config=json.loads((folder / "adapter_config.json").read_text()),
            )
            llm.collective_rpc("add_lora", args=(adapter,))
            return run(llm, LoRARequest("policy", 5000, "policy"))

        found = [give(source) for source in (old, new, new)]
        assert found == [(ids["old"], 0), (ids["new"], 0), (ids["new"], 64)]

    @pytest.mark.once
    def test_a_loaded_adapter_costs_no_call(self, llm, old, monkeypatch):
        run(llm, old)
        executor = llm.llm_engine.engine_core.engine_core.model_executor
        send, methods = executor.collective_rpc, set()

        def watch(method, *args, **kwargs):
            methods.add(method)
            return send(method, *args, **kwargs)

        monkeypatch.setattr(executor, "collective_rpc", watch)
        run(llm, old)
        assert methods == {"execute_model", "sample_tokens"}


def test_a_connectors_store(padded, old, new, tmp_path, runner):
    adapter = copy_adapter(old, tmp_path / "adapter")
    Path(adapter.lora_path, WEIGHTS).unlink()
    store = tmp_path / "store"
    store.mkdir()
    with engine(padded, **OPTIONS | on_disk(store)) as llm:
        (failed,) = llm.generate([LONG_PROMPT], lora_request=adapter)
        assert failed.outputs[0].finish_reason == "error" and not any(store.iterdir())
        copy_adapter(old, adapter.lora_path)
        right, cached = run(llm, adapter)
        assert cached == 0 and run(llm, adapter) == (right, 64)

        copy_adapter(new, adapter.lora_path)
        for other in (by_the_flag(llm, adapter, None), None):
            ids, cached = run(llm, other)
            assert ids != right and cached == 0
    if runner == "cpu":  # Another engine finds the blocks of the same weights.
        with engine(padded, **OPTIONS | on_disk(store)) as llm:
            assert run(llm, copy_adapter(old, tmp_path / "replica")) == (right, 64)


@pytest.mark.once
def test_the_load_routes(full_server, old, new, tmp_path):
    def load(adapter, **fields):
        body = {"lora_name": adapter.lora_name, "lora_path": adapter.lora_path}
        answer = full_server.http.post("/v1/load_lora_adapter", json=body | fields)
        answer.raise_for_status()
        fields = {"model": adapter.lora_name, "temperature": 0, "logprobs": 0}
        answer = full_server.complete(list(range(400, 600)), max_tokens=1, **fields)
        return answer.json()["choices"][0]["logprobs"]["token_logprobs"][0]

    adapter = copy_adapter(old, tmp_path)
    first, second = load(adapter), load(new)
    assert first != pytest.approx(second, abs=0.02)
    copy_adapter(new, tmp_path)
    assert load(adapter, load_inplace=True) == pytest.approx(second, abs=1e-3)

    body = {"lora_name": adapter.lora_name}
    full_server.http.post("/v1/unload_lora_adapter", json=body).raise_for_status()
    copy_adapter(old, tmp_path)
    assert load(adapter) == pytest.approx(first, abs=1e-3)


@pytest.mark.once
def test_a_stand_in_stores_no_blocks_without_its_images(tmp_path, monkeypatch):
    """With M-RoPE, images decide the positions of the tokens."""
    save_vision_model(tmp_path / "model")
    images = [Image.new("RGB", (112, 112), colour) for colour in ("red", "blue")]
    text = "ba<|vision_start|><|image_pad|><|vision_end|>" * 2 + " da" * 8
    prompt = {"prompt": text, "multi_modal_data": {"image": images}}
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
    options = {"limit_mm_per_prompt": {"image": 2, "video": 0}, "block_size": 32}
    options["skip_mm_profiling"] = True
    store = tmp_path / "store"
    with engine(str(tmp_path / "model"), **options | on_disk(store)) as llm:
        (right,) = llm.generate(prompt, params)
        shutil.rmtree(store)

        state = model_runner(llm).model_state
        add = state.add_request

        def fail_once(*_):
            raise MemoryError

        calls = iter([fail_once])
        monkeypatch.setattr(state, "add_request", lambda *a: next(calls, add)(*a))
        (failed,) = llm.generate(prompt, params)
        (again,) = llm.generate(prompt, params)
    assert failed.outputs[0].finish_reason == "error" and again.num_cached_tokens
    assert again.outputs[0].cumulative_logprob == pytest.approx(
        right.outputs[0].cumulative_logprob, abs=1e-3
    )


@pytest.mark.gpu_runner
def test_new_weights_for_the_vision_tower(tmp_path):
    model = tmp_path / "model"
    save_vision_model(model)
    config = LoraConfig(r=8, target_modules=["fc1", "fc2"], init_lora_weights=False)
    base = Qwen2VLForConditionalGeneration.from_pretrained(model)
    get_peft_model(base, config).save_pretrained(tmp_path / "saved")
    saved = LoRARequest("saved", 1, str(tmp_path / "saved"))
    adapter, new = (copy_adapter(saved, tmp_path / str(n), n) for n in (20, -20))

    def logprob(adapter):
        prompt = {
            "prompt": "ba<|vision_start|><|image_pad|><|vision_end|>",
            "multi_modal_data": {"image": Image.new("RGB", (56, 56), "red")},
        }
        params = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
        (result,) = llm.generate(prompt, params, lora_request=adapter)
        return result.outputs[0].cumulative_logprob

    options = {
        "limit_mm_per_prompt": {"image": 1, "video": 0},
        "skip_mm_profiling": True,
    }
    options |= {"enable_lora": True, "enable_tower_connector_lora": True}
    with engine(str(model), dtype="bfloat16", max_lora_rank=8, **options) as llm:
        before, right = logprob(adapter), logprob(new)
        copy_adapter(new, adapter.lora_path)
        assert logprob(replace(adapter, load_inplace=True)) == right != before
