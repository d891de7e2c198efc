"""Weights that come without a tokenizer. The model has 1,032 rows and 1,000 tokens."""

import asyncio
import shutil

import httpx
import pytest
from safetensors.torch import save_file

from checkpoints import EMBEDDING, HEAD, make_weights, with_added_tokens
from engines import (
    PROMPT,
    SMALL,
    Refusal,
    engine,
    generate,
    model_runner,
    serve,
    wait_until,
)
from trainer_extension import EXTENSION
from transfers import TRANSFER, transfer
from vllm import AsyncEngineArgs, SamplingParams
from vllm.sampling_params import BeamSearchParams
from vllm.v1.engine.async_llm import AsyncLLM

PADDING = list(range(1000, 1032))
NEW = 1001


def trained(name=HEAD, rows=1032):
    """The `padded` model's weights with another row for `NEW`, and a changed layer."""
    weights = make_weights(1032, loud=PADDING)
    weights[name][NEW] *= 2
    weights["model.norm.weight"] *= 1.5
    return weights | {name: weights[name][:rows] for name in (EMBEDDING, HEAD)}


def reload(llm, **kwargs):
    llm.collective_rpc("reload_weights", kwargs=kwargs)


def from_a_folder(llm, weights, folder):
    save_file(weights, folder / "model.safetensors")
    reload(llm, weights_path=str(folder))


def write(model, weights):
    for name in (EMBEDDING, HEAD):
        model.get_parameter(name).data[: len(weights[name])] = weights[name]


def is_sampled(llm, token_id):
    try:
        (output,) = generate(llm, max_tokens=1, logit_bias={token_id: 100})
    except Refusal as refusal:
        assert "vocab_limit" in str(refusal)
        return False
    assert list(output.token_ids) == [token_id]
    return True


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def started(cls, padded):
        options = TRANSFER | {"masked_token_ids": [7, 1031]}
        with engine(padded, enable_prefix_caching=False, **options) as llm:
            yield llm, model_runner(llm)

    @pytest.fixture
    def llm(self, started, padded):
        reload(started[0], weights_path=padded)
        assert not is_sampled(started[0], NEW)
        return started[0]

    @pytest.fixture
    def runner_of_llm(self, started):
        """Fetched beforehand, as the engine would notice any call to its workers."""
        return started[1]

    def test_one_line_says_so(self, llm, log):
        for more in (1002, 1003):
            weights = trained()
            weights[HEAD][more] *= 2
            reload(llm, weights_iterator=weights.items())
            assert is_sampled(llm, more)
        (line,) = log("no longer masks")
        assert "1001-1002" in line and "VLLM_VOCAB_LIMIT=tokenizer" in line

    @pytest.mark.parametrize("tensor", [HEAD, EMBEDDING])
    @pytest.mark.parametrize(
        "route", ["stream", "folder", "transfer", "runner", "load_weights", "data"]
    )
    def test_a_changed_row_is_unmasked_by_any_route(
        self, llm, runner_of_llm, padded, tmp_path, route, tensor
    ):
        weights, model = trained(tensor), runner_of_llm.get_model()
        shutil.copy(f"{padded}/config.json", tmp_path)
        {
            "stream": lambda: reload(llm, weights_iterator=iter(weights.items())),
            "folder": lambda: from_a_folder(llm, weights, tmp_path),
            "transfer": lambda: transfer(llm, weights),
            "runner": lambda: runner_of_llm.reload_weights(iter(weights.items())),
            "load_weights": lambda: model.load_weights(weights.items()),
            "data": lambda: write(model, weights),
        }[route]()
        assert is_sampled(llm, NEW) and not is_sampled(llm, NEW + 1)
        assert llm.get_masked_token_ids() == [7, 1000, *PADDING[2:]]

    def test_rows_cut_to_the_tokenizers_length(self, llm, runner_of_llm):
        for _ in range(2):
            runner_of_llm.get_model().load_weights(trained(rows=NEW + 1).items())
            assert is_sampled(llm, NEW)
            assert llm.get_masked_token_ids() == [7, 1000, *PADDING[2:]]

    def test_the_users_own_ids_stay_masked(self, llm):
        reload(llm, weights_iterator=make_weights(1032, seed=1).items())
        assert llm.get_masked_token_ids() == [7, 1031]

    @pytest.mark.parametrize("kind", [list, iter])
    def test_rows_beyond_the_models_are_not_dropped(self, llm, kind):
        with pytest.raises(ValueError, match="1032-1039 may be new tokens.*resized"):
            reload(llm, weights_iterator=kind(make_weights(1040).items()))
        assert not is_sampled(llm, NEW)

    def test_a_folder_with_a_tokenizer_says_what_is_padding(self, llm, checkpoint):
        reload(llm, weights_iterator=trained().items())
        assert is_sampled(llm, NEW)
        reload(llm, weights_path=checkpoint(1032, 1032, 1000, loud=(), seed=1))
        assert llm.get_masked_token_ids() == [7, *PADDING]

    def test_a_running_request_follows(self, llm):
        params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=8)
        llm.enqueue([PROMPT], params)
        llm.llm_engine.step()
        reload(llm, weights_iterator=favouring_padding().items())
        (result,) = llm.wait_for_completion(use_tqdm=False)
        first, *_, last = result.outputs[0].token_ids
        assert first < 1000 <= last

    def test_weights_that_sleep_are_not_read(self, llm):
        """Sleep frees no memory on a CPU, so this calls the hook in its place."""
        llm.collective_rpc("set_weights_asleep", args=(True,))
        reload(llm, weights_iterator=trained().items())
        assert NEW in llm.get_masked_token_ids()
        llm.collective_rpc("set_weights_asleep", args=(False,))
        assert is_sampled(llm, NEW)

    def test_after_update_vocab_mask_the_mask_stays(self, llm):
        """It comes last, since this holds until the engine ends."""
        llm.update_vocab_mask(with_added_tokens(1000, "<a>"))
        reload(llm, weights_iterator=make_weights(1040, seed=1).items())
        assert llm.get_masked_token_ids() == [7, *PADDING[1:]]

        weights = make_weights(1032)
        weights[HEAD][:1000] = 0
        weights[HEAD][1001] = -weights[HEAD][1000]
        llm.update_vocab_mask(with_added_tokens(1000, "<a>", "<b>"))
        reload(llm, weights_iterator=weights.items())
        params = BeamSearchParams(beam_width=1, max_tokens=1)
        (result,) = llm.beam_search([{"prompt_token_ids": PROMPT}], params)
        assert result.sequences[0].text.endswith(("<a>", "<b>"))


def favouring_padding():
    """Weights under which id 1000 or 1001 wins, whatever the input."""
    weights = make_weights(1032, loud=PADDING)
    weights[HEAD][1000] *= 1000
    weights[HEAD][1001] = -weights[HEAD][1000]
    return weights


@pytest.mark.once
@pytest.mark.parametrize(
    ("variable", "options", "masked"),
    [
        ("tokenizer", {}, PADDING),
        (" 1001 ", {}, PADDING[1:]),
        ("off", {"vocab_limit": "tokenizer"}, PADDING),
    ],
)
def test_a_stated_limit_keeps_its_mask(padded, monkeypatch, variable, options, masked):
    monkeypatch.setenv("VLLM_VOCAB_LIMIT", variable)
    with engine(padded, **options) as llm:
        reload(llm, weights_iterator=make_weights(1032, seed=1).items())
        assert llm.get_masked_token_ids() == masked


@pytest.mark.once
def test_a_request_that_is_paused_for_an_update_follows(padded, tmp_path):
    async def use():
        params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=200)
        stream = llm.generate(PROMPT, params, "0")
        await llm.pause_generation(mode="keep", clear_cache=False)
        first = asyncio.ensure_future(anext(stream))
        while not llm.output_processor.has_unfinished_requests():
            await asyncio.sleep(0.01)
        await llm.collective_rpc("load_file", args=(str(tmp_path / "weights"),))
        await llm.resume_generation()
        assert (await first).outputs[0].token_ids[0] in (1000, 1001)
        await stream.aclose()

    save_file(favouring_padding(), tmp_path / "weights")
    options = SMALL | {"worker_extension_cls": EXTENSION}
    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(padded, **options))
    try:
        asyncio.run(use())
    finally:
        llm.shutdown()


def test_every_api_server_process_follows(padded, tmp_path, monkeypatch):
    def call(method, *args):
        body = {"method": method, "args": args}
        return server.http.post("/collective_rpc", json=body).raise_for_status()

    def texts(token_id):
        """What both processes answer, with 400 for a refusal."""
        body = {"prompt": PROMPT, "max_tokens": 1, "logit_bias": {token_id: 100}}
        answers = [client.post("/v1/completions", json=body) for client in clients]
        return {
            a.json()["choices"][0]["text"] if a.is_success else 400 for a in answers
        }

    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    monkeypatch.setenv("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "600")
    flags = ["--api-server-count=2", f"--worker-extension-cls={EXTENSION}"]
    with serve(padded, tmp_path / "log", *flags) as server:
        clients = connect_to_each_process(server)
        assert texts(NEW) == {400}

        save_file(trained(), tmp_path / "weights")
        call("load_file", str(tmp_path / "weights"))
        assert NEW not in call("get_masked_token_ids").json()["results"][0]
        assert texts(NEW) == {""} and texts(1000) == {400}

        with_added_tokens(1000, "<a>").save_pretrained(tmp_path / "tokenizer")
        call("update_vocab_mask", str(tmp_path / "tokenizer"))
        shutil.rmtree(tmp_path / "tokenizer")
        assert texts(1000) == {"<a>"} and texts(NEW) == {400}

        call("add_tokens", "<b>")
        assert texts(1000) == {"<b>"}


def connect_to_each_process(server):
    """A client for each of the two API server processes, whose connection stays."""

    def has_both():
        limits = httpx.Limits(keepalive_expiry=None)
        url = server.http.base_url
        client = httpx.Client(base_url=url, timeout=120, limits=limits, trust_env=False)
        stream = client.get("/health").extensions["network_stream"]
        port = stream.get_extra_info("client_addr")[1]
        for process in server.family():
            if any(c.raddr and c.raddr.port == port for c in process.net_connections()):
                found[process.pid] = client
        return len(found) == 2

    found = {}
    wait_until(has_both)
    return list(found.values())
