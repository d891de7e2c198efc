"""The adapter-rows patch: adapters that bring rows of the embedding or the head.

Models have 1,000 tokens, and adapters add two. An adapter is right if its logprobs are
as close to peft's as rounding lets those of a plain LoRA be.
"""

import json
import logging
import shutil
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, TrainableTokensConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    Qwen2VLForConditionalGeneration,
)

import vllm
from adapters import HEAD_IS_OPTIONAL, LONG_PROMPT, LORA, WEIGHTS
from checkpoints import EMBEDDING, HEAD, make_tokenizer, make_weights, save_architecture
from engines import NGRAM, Refusal, engine, engine_config, greedy, metric, model_runner
from saved_adapters import (
    KINDS,
    PROMPT,
    ROOM,
    ROWS,
    Saved,
    check_like_peft,
    distance,
    sample,
    save_kind,
)
from vision import save_vision_model
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

BASES = {"padded": (1032, False), "unpadded": (1000, False), "tied": (1000, True)}
WHOLE = ["whole head", "whole embedding", "both whole"]


@pytest.fixture(scope="module")
def quiet(checkpoint):
    """Makes a model in which no row is louder than the others."""
    return lambda rows, tied=False: checkpoint(rows, rows, 1000, tied=tied, loud=[])


@pytest.fixture
def save(tmp_path_factory):
    def save(base, kind, rows=1002, **options):
        folder = tmp_path_factory.mktemp("adapter")
        return save_kind(folder, base, rows, **KINDS[kind] | options)

    return save


@pytest.fixture
def falsely_tied(quiet, tmp_path):
    """A model whose config says that it is tied, but that has a head of its own."""
    config = shutil.copytree(quiet(1032), tmp_path / "model") / "config.json"
    settings = json.loads(config.read_text()) | {"tie_word_embeddings": True}
    config.write_text(json.dumps(settings))
    return str(config.parent)


@pytest.fixture
def apart(monkeypatch):
    """For the Transformers backend, which changes that library's classes on 0.34.0."""
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")


def cause(llm, adapter):
    """Why loading the adapter is refused."""
    with pytest.raises(Refusal) as refusal:
        llm.llm_engine.add_lora(getattr(adapter, "request", adapter))
    return str(refusal.value)


def edit(adapter, change):
    path = Path(adapter.request.lora_path, WEIGHTS)
    save_file(change(load_file(path)), path)
    return adapter


def test_own_rows_need_no_new_option(quiet, save, runner):
    base = quiet(1032)
    kinds = "resize", "tokens", "LoRA on both"
    # Stock's warm-up on the CPU, which is on by default, fails with an adapted head.
    warm_up = {"enable_jit_warmup": runner == "cpu"}
    with engine(base, kernel_config=warm_up, **ROWS) as llm:
        check_like_peft(llm, base, [save(base, kind) for kind in kinds])
        whole = save(base, "whole head", None)
        assert "--max-lora-whole-embeddings=1 (0.5 MiB)" in cause(llm, whole)
        (failed,) = sample(llm, [whole])
        assert "lm_head.weight has shape (1032, 128)" in failed.stop_reason


@pytest.mark.once
def test_an_adapter_of_the_model_before_it_grew(quiet, save, tmp_path):
    small, prompt = quiet(1000), [1, 300, 500]
    grown = AutoModelForCausalLM.from_pretrained(small)
    grown.resize_token_embeddings(1002)
    grown.save_pretrained(tmp_path)
    make_tokenizer(1002).save_pretrained(tmp_path)
    kinds = "LoRA on the head", "LoRA on the embedding"
    adapters = [save(small, kind, None, tokenizer=False) for kind in kinds]
    with engine(str(tmp_path), **ROWS) as llm:
        if vllm.__version_tuple__ < (0, 36):  # Stock refuses it too.
            assert "uses 1002" in cause(llm, adapters.pop())
        outputs = sample(llm, adapters, [prompt] * len(adapters), count=1)
    for adapter, output in zip(adapters, outputs, strict=True):
        ours = torch.tensor([output.logprobs[0][i].logprob for i in range(1000)])
        theirs = adapter.model(torch.tensor([prompt])).logits[0, -1]
        assert (ours.log_softmax(0) - theirs.log_softmax(0)).abs().max() < 0.2


def test_each_request_gets_its_own_lora_of_the_embedding(checkpoint, save, apart):
    """The model has no padding, and the adapters add nothing."""
    base = checkpoint(1002, 1002, 1002)
    options = {"rows": None, "tokenizer": False}
    pair = [save(base, "LoRA on the embedding", seed=s, **options) for s in (1, 2)]
    with engine(base, model_impl="transformers", **ROWS) as llm:
        together = sample(llm, pair)
    assert max(map(distance, pair, together)) < 0.2


@pytest.mark.parametrize("name", BASES)
def test_each_kind_is_as_close_to_peft_as_a_plain_lora(quiet, save, runner, name):
    rows, tied = BASES[name]
    base = quiet(rows, tied)
    # peft cannot run what TRL asks for on a tied model.
    kinds = [kind for kind in KINDS if not (tied and kind == "as TRL")]
    if runner == "gpu":  # Its interpreter is slow, so each base gets a third.
        kinds = kinds[list(BASES).index(name) :: 3]
    adapters = [save(base, kind) for kind in kinds]
    if name == "padded" and runner == "cpu":  # Not resized, and resized upwards.
        adapters += [save(base, kind, None) for kind in kinds if kind != "resize"]
        adapters += [save(base, kind, 1040) for kind in ("resize", "as TRL")]
    with engine(base, **ROOM) as llm:
        check_like_peft(llm, base, adapters)


@pytest.mark.once
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mistral", {}),  # Upstream cannot adapt its embedding or head.
        ("gemma2", {"head_dim": 64}),  # Its embedding is scaled, and is its head.
        ("phi", {}),  # Its head has a bias.
    ],
)
def test_other_architectures(tmp_path, save, apart, model_type, settings):
    save_architecture(tmp_path, model_type, vocab_size=1000, **settings)
    make_tokenizer(1000).save_pretrained(tmp_path)
    base = str(tmp_path)
    kinds = "resize", "tokens", "whole head", "both whole"
    with engine(base, **ROOM) as llm:
        check_like_peft(llm, base, [save(base, kind) for kind in kinds])


@pytest.mark.once
def test_a_checkpoint_with_a_head_that_its_config_ties(falsely_tied, save):
    kinds = "tokens", "LoRA on the embedding"
    with engine(falsely_tied, **ROWS) as llm:
        check_like_peft(llm, falsely_tied, [save(falsely_tied, k, None) for k in kinds])


@pytest.mark.once
def test_trained_tokens_of_a_tied_pooling_model(tmp_path, save):
    save_architecture(tmp_path, "qwen3", head_dim=64, tie_word_embeddings=True)
    adapter = save(str(tmp_path), "tokens", None, tokenizer=False)
    prompt = PROMPT[:3]  # The last token is a trained one.
    with engine(str(tmp_path), runner="pooling", **ROWS) as llm:
        (result,) = llm.embed([prompt], lora_request=adapter.request)
    states = adapter.model.base_model.model.model(torch.tensor([prompt]))[0]
    ours = torch.tensor(result.outputs.embedding)
    assert torch.cosine_similarity(ours, states[0, -1], 0) > 0.999


@pytest.mark.once
def test_saved_copies_are_not_compared_with_random_weights(quiet, save):
    base = quiet(1032)
    with engine(base, load_format="dummy", **ROWS) as llm:
        assert llm.llm_engine.add_lora(save(base, "LoRA on both", None).request)


@pytest.mark.once
class TestOneEngine:
    """It has one slot for whole tables, and eight extra rows."""

    @pytest.fixture(scope="class")
    @classmethod
    def base(cls, quiet):
        return quiet(1000)

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, base):
        options = ROOM | {"max_lora_whole_embeddings": 1, "max_cpu_loras": 8}
        with engine(base, disable_log_stats=False, block_size=32, **options) as llm:
            yield llm

    def test_whole_tables_take_turns(self, llm, base, save):
        adapters = [save(base, kind) for kind in [*WHOLE, "tokens"]]
        assert llm.llm_engine.add_lora(adapters[0].request)
        assert llm.llm_engine.pin_lora(adapters[0].request.lora_int_id)
        check_like_peft(llm, base, adapters * 2)
        llm.llm_engine.remove_lora(adapters[0].request.lora_int_id)

    def test_the_prefix_cache_tells_them_apart(self, llm, base, save):
        kinds = "tokens", "whole embedding", "resize"
        adapters, prompt = [save(base, kind) for kind in kinds], PROMPT + LONG_PROMPT
        hits = metric(llm, "prefix_cache_hits")
        for _ in range(2):
            check_like_peft(llm, base, adapters, prompt)
        assert metric(llm, "prefix_cache_hits") > hits

    def test_extra_rows_are_padding_for_the_others(self, llm, base, save):
        assert llm.get_masked_token_ids() == list(range(1000, 1008))
        (output,) = sample(llm, [None], count=1)
        assert all(output.logprobs[0][i].logprob == -torch.inf for i in (1000, 1007))
        for tokenizer in (True, False):
            adapter = save(base, "tokens", tokenizer=tokenizer).request
            assert llm.get_masked_token_ids(adapter) == list(range(1002, 1008))

    def test_a_running_adapter_becomes_whole_beside_another(self, llm, base, save):
        first, second = save(base, "whole head"), save(base, "tokens")
        later, requests = save(base, "both whole"), llm.llm_engine
        params = SamplingParams(
            max_tokens=5, temperature=0, logprobs=-1, ignore_eos=True
        )
        for name, adapter in (("first", first), ("second", second)):
            prompt = {"prompt_token_ids": PROMPT}
            requests.add_request(name, prompt, params, lora_request=adapter.request)
        requests.step()
        name, lora_id = second.request.lora_name, second.request.lora_int_id
        path = second.request.lora_path
        shutil.copytree(later.request.lora_path, path, dirs_exist_ok=True)
        requests.add_lora(LoRARequest(name, lora_id, path, load_inplace=True))
        outputs = {}
        while requests.has_unfinished_requests():
            outputs |= {done.request_id: done.outputs[0] for done in requests.step()}
        assert distance(first, outputs["first"]) < 0.2
        assert distance(later, outputs["second"], steps=slice(-1, None)) < 0.2

    def test_a_copy_in_another_precision_is_no_change(self, llm, base, save):
        def halved(tensors):
            return {name: tensor.half() for name, tensor in tensors.items()}

        adapter = edit(save(base, "LoRA on both"), halved)
        check_like_peft(llm, base, [adapter])
        manager = model_runner(llm).lora_manager._adapter_manager
        own = manager.get_adapter(adapter.request.lora_int_id).own_rows
        assert [rows.positions.tolist() for rows in own.values()] == [[1000, 1001]] * 2

    def test_more_trained_tokens_than_a_slot_has_rows(self, llm, base, save):
        many = [*range(300, 900), 1000, 1001]
        indices = {"embed_tokens": many, "lm_head": many[::-1]}
        adapter = save(base, "tokens", trainable_token_indices=indices)

        def without_copies(tensors):
            return {n: t for n, t in tensors.items() if "base_layer" not in n}

        check_like_peft(llm, base, [edit(adapter, without_copies)])

    def test_a_bin_file(self, llm, base, save):
        adapter = save(base, "as TRL")
        path = Path(adapter.request.lora_path, WEIGHTS)
        torch.save(load_file(path), path.with_name("adapter_model.bin"))
        path.unlink()
        check_like_peft(llm, base, [adapter])

    def test_what_cannot_be_served_is_refused(self, llm, base, save):
        def renamed(tensors):
            return {n.replace(".layers.", ".blocks."): t for n, t in tensors.items()}

        def narrowed(tensors):
            head = "base_model.model.lm_head.weight"
            return tensors | {head: tensors[head][:, :64].contiguous()}

        def shortened(tensors):
            return {name: tensor[:900] for name, tensor in tensors.items()}

        large = save(base, "resize", 1064)
        assert "(1064, 128), for 1064 ids" in cause(llm, large)
        assert "--lora-extra-vocab-size=64 (0.2 MiB)" in cause(llm, large)
        with pytest.raises(Refusal, match="lora-extra-vocab-size"):
            sample(llm, [large])
        assert "no layer for any" in cause(llm, edit(save(base, "resize"), renamed))
        assert "have 128 values" in cause(llm, edit(save(base, "resize"), narrowed))
        assert "uses 1000" in cause(llm, edit(save(base, "whole head"), shortened))
        norms = save(base, "resize", modules_to_save=["lm_head", "norm"])
        assert "Unsupported modules_to_save: ['norm']" in cause(llm, norms)

        lost = save(base, "tokens")
        config = Path(lost.request.lora_path, "adapter_config.json")
        settings = json.loads(config.read_text()) | {"trainable_token_indices": [1]}
        config.write_text(json.dumps(settings))
        assert "does not give an id for each row" in cause(llm, lost)

    def test_trainable_tokens_without_lora(self, llm, base, tmp_path):
        config = TrainableTokensConfig(token_indices=[5, 6])
        model = get_peft_model(AutoModel.from_pretrained(base), config)
        model.save_pretrained(tmp_path)
        refusal = cause(llm, LoRARequest("tokens", 1, str(tmp_path)))
        assert "LoraConfig(trainable_token_indices" in refusal

    def test_weight_updates_have_no_extra_rows(self, llm, base, save, quiet):
        def update(weights):
            kwargs = {"weights_iterator": list(weights.items())}
            llm.collective_rpc("reload_weights", kwargs=kwargs)

        before = greedy(llm)
        update(make_weights(1000, seed=1))
        assert greedy(llm, [1, 301]) and llm.reset_prefix_cache()
        assert greedy(llm) != before
        assert llm.get_masked_token_ids() == list(range(1000, 1008))
        with pytest.raises(ValueError, match=r"\(1002, 128\).*cannot grow"):
            update({name: make_weights(1002)[name] for name in (EMBEDDING, HEAD)})
        llm.collective_rpc("reload_weights", kwargs={"weights_path": base})
        assert greedy(llm) == before
        assert llm.get_masked_token_ids() == list(range(1000, 1008))
        check_like_peft(llm, base, [save(base, "as TRL")])


@pytest.mark.once
@pytest.mark.parametrize(
    ("limit", "masked"), [("off", range(1002, 1008)), (1001, range(1001, 1008))]
)
def test_extra_rows_are_masked_under_any_vocab_limit(quiet, save, limit, masked):
    base = quiet(1000)
    with engine(base, vocab_limit=limit, **ROOM) as llm:
        assert llm.get_masked_token_ids() == list(range(1000, 1008))
        assert llm.get_masked_token_ids(save(base, "tokens").request) == list(masked)


@pytest.mark.once
def test_the_memory_is_reserved_with_the_model(quiet):
    def reserved(worker):
        model = worker.get_model()
        head = next(m for m in model.modules() if getattr(m, "adapter_rows", None))
        return head.adapter_rows._rows.shape

    with engine(quiet(1000), **ROOM | {"lora_extra_vocab_size": 24}) as llm:
        # Three slots of 512 and 24 rows, and two whole ones.
        assert llm.collective_rpc(reserved) == [(3 * 536 + 2 * 1024, 128)]


@pytest.mark.once
@pytest.mark.since("0.35.0")
def test_without_upstreams_option(quiet, save):
    base = quiet(1032)
    with engine(base, **ROWS | {"enable_lora_embedding_modules": False}) as llm:
        for kind in ("LoRA on the head", "LoRA on the embedding", "tokens", "resize"):
            assert "--enable-lora-embedding-modules" in cause(llm, save(base, kind))
        every = cause(llm, save(base, "as TRL", 1088))
        options = "embedding-modules", "vocab-size=56", "whole-embeddings=1"
        assert all(option in every for option in options)

        def unchanged(tensors):
            rows = make_weights(1002)
            return tensors | {
                f"base_model.model.{n}": rows[n] for n in (EMBEDDING, HEAD)
            }

        assert llm.llm_engine.add_lora(edit(save(base, "resize"), unchanged).request)


@pytest.mark.until("0.34.0")  # Later, upstream refuses them beside an adapted head.
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_prompt_logprobs(tmp_path, save, model_type):
    save_architecture(tmp_path, model_type, vocab_size=1000)
    make_tokenizer(1000).save_pretrained(tmp_path)
    adapters = [save(str(tmp_path), k) for k in ("other tokens in the head", "as TRL")]
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    with engine(str(tmp_path), **ROOM) as llm:
        requests = [None, *(adapter.request for adapter in adapters)]
        results = llm.generate(
            [[1, 5, 6], PROMPT, PROMPT], params, lora_request=requests
        )
    for adapter, result in zip(adapters, results[1:], strict=True):
        logprobs = adapter.model(torch.tensor([PROMPT])).logits[0].log_softmax(1)
        for n, token in enumerate(PROMPT[1:]):
            found = result.prompt_logprobs[n + 1][token].logprob
            assert found == pytest.approx(logprobs[n, token].item(), abs=0.1)


@pytest.mark.once
def test_modules_that_the_operator_leaves_out(quiet, save, log):
    base = quiet(1032)
    with engine(base, **ROWS, lora_target_modules=["qkv_proj"]) as llm:
        (output,) = sample(llm, [save(base, "LoRA on the head", 1096)])
        assert output.finish_reason == "length" and log("not applied, such as lm_head")
        assert "embed_tokens in --lora-target-modules" in cause(
            llm, save(base, "tokens")
        )


@pytest.mark.once
def test_weights_for_a_vision_tower_are_not_dropped(tmp_path):
    save_vision_model(model := tmp_path / "model")

    def saved(number, is_trained):
        targets = ["fc1", "q_proj"]
        config = LoraConfig(
            r=8, target_modules=targets, init_lora_weights=not is_trained
        )
        base = Qwen2VLForConditionalGeneration.from_pretrained(model)
        get_peft_model(base, config).save_pretrained(folder := tmp_path / str(number))
        return LoRARequest(str(number), number, str(folder))

    options = {
        "limit_mm_per_prompt": {"image": 1, "video": 0},
        "skip_mm_profiling": True,
    }
    with engine(str(model), **LORA | options) as llm:
        refusal = cause(llm, saved(1, is_trained=True))
        assert (
            "visual.blocks.0" in refusal and "--enable-tower-connector-lora" in refusal
        )
        # Training on text alone leaves the tower's weights at zero.
        assert llm.llm_engine.add_lora(saved(2, is_trained=False))


@pytest.mark.once
@pytest.mark.since("0.35.0")  # Before, upstream refuses it.
def test_lora_of_a_head_that_takes_none_is_not_dropped(tmp_path, apart):
    """The Transformers backend has this head outside of its language model."""
    save_vision_model(model := tmp_path / "model")
    base = Qwen2VLForConditionalGeneration.from_pretrained(model)
    config = LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    get_peft_model(base, config).save_pretrained(folder := tmp_path / "adapter")
    options = {"model_impl": "transformers", "skip_mm_profiling": True}
    limits = {"image": 1, "video": 0}
    with engine(str(model), limit_mm_per_prompt=limits, **ROWS | options) as llm:
        (output,) = sample(llm, [Saved(LoRARequest("a", 1, str(folder)), base)])
    assert "this model's head takes no LoRA" in output.stop_reason


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs `vllm vocab --adapter`, and returns its exit status and its text."""
    from vllm.entrypoints.cli.main import main

    def run(base, adapter, *flags):
        folder = getattr(adapter, "request", None) and adapter.request.lora_path
        command = ["vllm", "vocab", base, "--adapter", folder or adapter, *flags]
        monkeypatch.setattr(sys, "argv", command)
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        return ended.value.code, printed.out or printed.err

    monkeypatch.setattr(logging.getLogger("vllm"), "handlers", [])
    return run


@pytest.mark.once
def test_vllm_vocab_says_what_the_engine_does(quiet, save, run):
    base, flag = quiet(1000), "--enable-lora-embedding-modules"
    adapter = save(base, "as TRL")
    with engine(base, **ROWS) as llm:
        refusal = cause(llm, adapter)
    status, text = run(base, adapter, flag, "--max-loras=3")
    assert status == 1 and "1000-1001 of the embedding; the whole head" in text
    for need in ("vocab-size=2 (0.0 MiB)", "whole-embeddings=1 (0.5 MiB)"):
        assert need in text and need in refusal

    room = "--lora-extra-vocab-size=2", "--max-lora-whole-embeddings=1"
    assert run(base, adapter, *room)[0] == 0
    status, text = run(tied := quiet(1032, True), save(tied, "tokens"), flag, "--json")
    rows = dict.fromkeys(["embedding", "head"], [300, 1000, 1001])
    assert status == 0 and json.loads(text)["adapter_rows"] == rows
    status, text = run(base, base)
    assert status == 2 and "has no adapter_model.safetensors" in text


@pytest.mark.once
def test_vllm_vocab_ties_as_the_engine_does(falsely_tied, save, run):
    flags = "--enable-lora-embedding-modules", "--json"
    adapter = save(falsely_tied, "LoRA on the embedding", None)
    status, text = run(falsely_tied, adapter, *flags)
    assert status == 0 and json.loads(text)["adapter_rows"] == {}


@pytest.mark.once
def test_vllm_vocab_refuses_what_the_loader_does(quiet, save, run):
    base, flag = quiet(1032), "--max-lora-whole-embeddings=1"
    adapter = save(base, "resize", modules_to_save=["lm_head", "norm"])
    status, text = run(base, adapter, flag)
    assert status == 1 and "Unsupported modules_to_save: ['norm']" in text
    status, text = run(base, adapter, "--lora-extra-vocab-size=-1")
    assert status == 2 and "greater than or equal to 0" in text
    Path(adapter.request.lora_path, "adapter_config.json").write_text("")
    status, text = run(base, adapter, flag)
    assert status == 2 and "adapter_config.json is not JSON" in text


@pytest.mark.gpu_runner
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_with_speculation(quiet, save, method):
    base = quiet(1000)
    drafts = {"method": method, "model": base, "num_speculative_tokens": 2}
    options = {"speculative_config": dict(NGRAM) if method == "ngram" else drafts}
    adapters = [save(base, "as TRL"), save(base, "other tokens in the head")]
    with engine(base, disable_log_stats=False, **ROOM | options) as llm:
        # With the answers' first tokens, the prompt repeats, so that there are drafts.
        firsts = [output.token_ids[0] for output in sample(llm, adapters, count=1)]
        prompt = [*PROMPT, firsts[0], 1000, 1001, *PROMPT, firsts[1], 1001, *PROMPT]
        check_like_peft(llm, base, adapters, prompt, count=4)
        assert metric(llm, "spec_decode_num_draft_tokens") > 0


@pytest.mark.once
def test_the_options_are_checked(quiet):
    for option in ("lora_extra_vocab_size", "max_lora_whole_embeddings"):
        with pytest.raises(
            ValueError, match=f"(?s){option}.*greater than or equal to 0"
        ):
            engine_config(quiet(1000), **LORA, **{option: -1})
    config = engine_config(quiet(1000), **ROOM)
    assert getattr(config.lora_config, "enable_embedding_modules", not HEAD_IS_OPTIONAL)
