"""The adapter-tokens patch. The model has 1,032 rows and 1,000 tokens."""

import json
import shutil

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from adapters import HEAD_IS_OPTIONAL, LORA, save_adapter
from checkpoints import make_tokenizer, with_added_tokens
from engines import NGRAM, PROMPT, Refusal, engine, metric, model_runner, serve
from processors import spec
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import BeamSearchParams

ADDED = {1000: "<cat>", 1001: "<dog>"}


@pytest.fixture(scope="module")
def pets(padded, tmp_path_factory):
    tokenizer = with_added_tokens(1000, *ADDED.values())
    folder = tmp_path_factory.mktemp("pets")
    return save_adapter(folder, padded, tokenizer, favours=ADDED)


def run(llm, adapters, **params):
    """The completions of one request for each adapter, all in one batch."""
    params = {"max_tokens": 4, "temperature": 0, "ignore_eos": True} | params
    results = llm.generate(
        [PROMPT] * len(adapters), SamplingParams(**params), lora_request=adapters
    )
    return [output for result in results for output in result.outputs]


def spelled(output):
    return "".join(ADDED[i] for i in output.token_ids)


def test_added_tokens_are_for_their_adapter_alone(padded, pets, tmp_path):
    plain = save_adapter(tmp_path / "plain", padded)
    copied = save_adapter(
        tmp_path / "copied", padded, make_tokenizer(1000), favours=ADDED
    )
    with engine(padded, **LORA) as llm:
        own, *others = run(llm, [pets, None, plain, copied], logprobs=1)
        assert own.text == spelled(own)
        for token_id, logprobs in zip(own.token_ids, own.logprobs, strict=True):
            assert logprobs[token_id].decoded_token == ADDED[token_id]
        assert all(max(output.token_ids) < 1000 for output in others)
        # The next requests take over its slot.
        assert all(
            max(o.token_ids) < 1000 for o in run(llm, [copied] * 8, max_tokens=1)
        )


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, padded):
        with engine(padded, masked_token_ids=[1003], **LORA) as llm:
            yield llm

    def test_several_sequences_and_stop_strings(self, llm, pets):
        outputs = run(llm, [pets], n=3, temperature=1, seed=1)
        assert [o.text for o in outputs] == [spelled(o) for o in outputs]
        (stopped,) = run(llm, [pets], stop=list(ADDED.values()))
        assert stopped.stop_reason in ADDED.values() and len(stopped.token_ids) == 1

    def test_beam_search(self, llm, pets):
        params = BeamSearchParams(beam_width=2, max_tokens=2, ignore_eos=True)
        prompts = [{"prompt_token_ids": PROMPT}]
        (result,) = llm.beam_search(prompts, params, lora_request=pets)
        best = result.sequences[0]
        assert best.text.endswith("".join(ADDED[i] for i in best.tokens[-2:]))

    @pytest.mark.parametrize(
        "params",
        [
            {"allowed_token_ids": [1001]},
            {"logit_bias": {1001: 100}, "allowed_token_ids": [5, 1001]},
            {"logits_processors": [spec("allow_tokens", ids=[1001])]},
        ],
    )
    def test_a_request_may_ask_for_its_adapters_tokens(
        self, llm, padded, tmp_path, params
    ):
        tokenizer = with_added_tokens(1000, *ADDED.values())
        adapter = save_adapter(tmp_path, padded, tokenizer, targets=["q_proj"])
        assert run(llm, [adapter], **params)[0].text == "<dog>" * 4
        with pytest.raises((Refusal, ValueError), match="vocab_limit"):
            run(llm, [None], **params)

    def test_without_a_tokenizer_the_rows_that_it_changes_are_its_own(
        self, llm, padded, tmp_path, log
    ):
        adapter = save_adapter(tmp_path, padded, favours=ADDED)
        own, base = run(llm, [adapter, None])
        assert set(own.token_ids) <= ADDED.keys() and max(base.token_ids) < 1000
        assert llm.get_masked_token_ids(adapter) == list(range(1002, 1032))
        assert len(log("no longer masks 2 ids (1000-1001)")) == 1

    def test_a_constraint_still_holds(self, llm, pets):
        digits = [spec("regex", pattern="[0-9]+")]
        assert run(llm, [pets], logits_processors=digits)[0].text.isdigit()

    def test_masked_token_ids_stay_masked(self, llm, padded, tmp_path):
        tokenizer = with_added_tokens(1000, "<a>", "<b>", "<c>", "<d>")
        adapter = save_adapter(tmp_path, padded, tokenizer, favours=[1003, 1002])
        assert llm.get_masked_token_ids(adapter) == list(range(1003, 1032))
        assert llm.get_masked_token_ids() == list(range(1000, 1032))
        assert 1003 not in run(llm, [adapter], max_tokens=8)[0].token_ids

    def test_a_batch_without_such_an_adapter_has_one_operation(
        self, llm, pets, monkeypatch
    ):
        class Record(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                operations.append(func.__name__)
                return func(*args, **(kwargs or {}))

        def recorded(*args):
            with Record():
                fill(*args)

        mask, operations = model_runner(llm).adapter_mask, []
        run(llm, [pets])
        fill = mask.fill
        monkeypatch.setattr(mask, "fill", recorded)
        run(llm, [None], max_tokens=1)
        assert operations == ["index_fill_.int_Scalar"]

    def test_rows_cut_to_the_tokenizers_length(self, llm, padded, tmp_path):
        """That is what `resize_token_embeddings(len(tokenizer))` does to padding."""
        tokenizer = with_added_tokens(1000, *ADDED.values())
        options = {"rows": 1002, "targets": ["embed_tokens", "lm_head"]}
        adapter = save_adapter(tmp_path, padded, tokenizer, favours=ADDED, **options)
        (output,) = run(llm, [adapter])
        assert output.text == spelled(output)

    def test_it_follows_the_folder_as_the_workers_may(
        self, llm, padded, pets, tmp_path
    ):
        def first_token():
            return run(llm, [adapter], max_tokens=1)[0]

        folder = tmp_path / "adapter"
        adapter = LoRARequest("late", 999, str(folder))
        with pytest.raises(Exception, match="No adapter found"):
            llm.llm_engine.add_lora(adapter)
        shutil.copytree(pets.lora_path, folder)
        assert first_token().text in ADDED.values()
        shutil.rmtree(folder)
        assert first_token().text in ADDED.values()

        llm.collective_rpc("remove_lora", args=(999,))
        save_adapter(folder, padded, make_tokenizer(1000), favours=ADDED)
        assert first_token().token_ids[0] < 1000
        shutil.copytree(pets.lora_path, folder, dirs_exist_ok=True)
        assert first_token().text in ADDED.values()

    def test_reading_its_tokenizer_logs_no_error(self, llm, padded, tmp_path, log):
        adapter = save_adapter(tmp_path, padded, with_added_tokens(1000, "<new>"))
        assert 1000 not in llm.get_masked_token_ids(adapter)
        assert log("adds tokens for the ids 1000") and not log("Error")

    def test_another_models_tokenizer_does_not_decode(self, llm, padded, tmp_path, log):
        stray = make_tokenizer(1002, style="bytes")
        adapter = save_adapter(tmp_path, padded, stray, targets=["q_proj"])
        own, base = run(llm, [adapter, None], allowed_token_ids=[500])
        assert own.text == base.text and log("does not extend the engine's")

    @pytest.mark.parametrize("kind", ["no vocabulary", "own code"])
    def test_added_ids_count_if_the_tokenizer_cannot_be_loaded(
        self, llm, padded, tmp_path, kind
    ):
        adapter, ran = save_adapter(tmp_path, padded), tmp_path / "ran"
        listed = {"1000": {"content": "<cat>"}}
        config = {"tokenizer_class": "Own", "added_tokens_decoder": listed}
        if kind == "own code":
            config["auto_map"] = {"AutoTokenizer": ["own.Own", None]}
            (tmp_path / "own.py").write_text(f"open({str(ran)!r}, 'w')")
            (tmp_path / "own.tiktoken").write_text("YQ== 0")
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        (tmp_path / "added_tokens.json").write_text('{"<dog>": 1001}')
        assert llm.get_masked_token_ids(adapter) == list(range(1002, 1032))
        assert not ran.exists()

    def test_a_broken_tokenizer_hides_nothing(self, llm, padded, tmp_path, log):
        adapter = save_adapter(tmp_path, padded, favours=ADDED)
        (tmp_path / "tokenizer.json").write_text("{")
        assert set(run(llm, [adapter])[0].token_ids) <= ADDED.keys()
        assert log("masks nothing for the adapter")

    def test_a_front_end_that_sends_no_ids(self, llm, pets):
        engine = llm.llm_engine
        params = SamplingParams(max_tokens=2, temperature=0)
        prompt = {"type": "token", "prompt_token_ids": PROMPT}
        request = engine.input_processor.process_inputs(
            "0", prompt, params, ("generate",)
        )
        request.lora_request = pets
        engine.add_request("0", request, params)
        (result,) = llm.wait_for_completion(use_tqdm=False)
        assert set(result.outputs[0].token_ids) <= ADDED.keys()


@pytest.mark.once
@pytest.mark.parametrize(
    ("options", "is_sampled", "is_decoded"),
    [
        ({"vocab_limit": "off"}, True, True),
        ({"vocab_limit": 1000}, False, False),
        ({"skip_tokenizer_init": True}, True, False),
    ],
)
def test_other_settings(padded, pets, options, is_sampled, is_decoded):
    with engine(padded, **LORA, **options) as llm:
        (output,) = run(llm, [pets])
    assert (set(output.token_ids) <= ADDED.keys()) == is_sampled
    assert ("<cat>" in output.text or "<dog>" in output.text) == is_decoded


@pytest.mark.gpu_runner
def test_with_speculation(padded, pets):
    prompt = [1000, 1001, 1001, 1000, 1000] * 2
    params = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True)
    options = {"speculative_config": dict(NGRAM), "disable_log_stats": False}
    with engine(padded, **LORA, **options) as llm:
        base, own = llm.generate([prompt] * 2, params, lora_request=[None, pets])
        assert metric(llm, "spec_decode_num_accepted_tokens") > 0
    assert own.outputs[0].text == spelled(own.outputs[0])
    assert max(base.outputs[0].token_ids) < 1000


@pytest.mark.once
def test_over_http(padded, pets, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    flags = ["--enable-lora", "--dtype=bfloat16"]
    if HEAD_IS_OPTIONAL:
        flags += ["--enable-lora-embedding-modules"]
    flags += ["--lora-modules", f"pets={pets.lora_path}"]
    large = save_adapter(tmp_path / "large", padded, rows=1096)
    with serve(padded, tmp_path / "log", *flags) as server:

        def said(model, **options):
            chunks = server.client.chat.completions.create(
                model=model,
                messages=[{"role": "user", "content": "bada"}],
                max_tokens=3,
                stream=True,
                **options,
            )
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

        def call(method, **body):
            return server.http.post("/collective_rpc", json={"method": method} | body)

        assert said("pets").replace("<cat>", "<dog>") == "<dog>" * 3
        beams = server.complete(model="pets", use_beam_search=True, max_tokens=1)
        assert beams.json()["choices"][0]["text"] in ADDED.values()
        assert server.complete(logit_bias={1001: 100}).status_code == 400

        body = {"lora_name": "large", "lora_path": large.lora_path}
        refused = server.http.post("/v1/load_lora_adapter", json=body)
        assert refused.status_code == 400 and "vocab-size=64" in refused.text

        # The same server shows what a trainer can do over HTTP.
        assert call("update_vocab_mask", args=[pets.lora_path]).is_success
        assert call("get_masked_token_ids").json()["results"] == [[*range(1002, 1032)]]
        assert said("tiny", logit_bias={1001: 100}) == "<dog>" * 3
