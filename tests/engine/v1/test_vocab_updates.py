"""The vocab-updates patch. The engine starts with 1,032 rows and 1,000 tokens."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from checkpoints import make_tokenizer, make_weights, with_added_tokens
from engines import (
    PROMPT,
    SMALL,
    Refusal,
    engine,
    free_port,
    generate,
    model_runner,
    sampled_ids,
)
from vllm import AsyncEngineArgs, SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

PADDING = list(range(1000, 1032))


@pytest.fixture
def grown(checkpoint):
    """Its tokenizer has a token for 16 of the padding rows, which it favours."""
    return checkpoint(1032, 1032, 1016, loud=PADDING)


def reload(llm, **kwargs):
    llm.collective_rpc("reload_weights", kwargs=kwargs)


def forced(llm, token_id):
    """The text of the token, if a request can have it sampled."""
    (output,) = generate(llm, max_tokens=1, logit_bias={token_id: 100})
    assert list(output.token_ids) == [token_id]
    return output.text.strip()


def test_a_reload_follows_the_folders_tokenizer(padded, grown):
    with engine(padded, enable_prefix_caching=False) as llm:
        reload(llm, weights_path=grown)
        assert 1000 <= max(sampled_ids(llm, n=4, max_tokens=4)) < 1016
        assert forced(llm, 1015) == make_tokenizer(1016).decode([1015]).strip() != ""
        reload(llm, weights_path=padded)
        assert max(sampled_ids(llm, n=4, max_tokens=4)) < 1000
        with pytest.raises(Refusal, match="vocab_limit=auto masks"):
            forced(llm, 1015)


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def started(cls, padded):
        with engine(padded, enable_prefix_caching=False, masked_token_ids=[7]) as llm:
            yield llm

    @pytest.fixture
    def llm(self, started, padded):
        reload(started, weights_path=padded)
        assert started.get_masked_token_ids() == [7, *PADDING]
        return started

    def test_a_folder_that_is_saved_over(self, llm, padded, tmp_path):
        shutil.copytree(padded, tmp_path, dirs_exist_ok=True)
        reload(llm, weights_path=str(tmp_path))
        with_added_tokens(1000, "<new>").save_pretrained(tmp_path)
        reload(llm)
        assert llm.get_masked_token_ids() == [7, *PADDING[1:]]
        assert forced(llm, 1000) == "<new>"

    @pytest.mark.parametrize("content", [None, "{"])
    def test_a_folder_without_a_usable_tokenizer_keeps_the_mask(
        self, llm, grown, tmp_path, content, log
    ):
        reload(llm, weights_path=grown)
        ignore = shutil.ignore_patterns("tokenizer*")
        shutil.copytree(grown, tmp_path, dirs_exist_ok=True, ignore=ignore)
        if content:
            (tmp_path / "tokenizer.json").write_text(content)
        reload(llm, weights_path=str(tmp_path))
        assert llm.get_masked_token_ids() == [7, *PADDING[16:]]
        assert len(log("mask is unchanged")) == bool(content)

    def test_tokens_beyond_the_models_rows_are_not_dropped(self, llm, checkpoint):
        with pytest.raises(ValueError, match=r"\(1064, 128\).*not known to be padding"):
            reload(llm, weights_path=checkpoint(1064, 1064, 1040))
        assert llm.get_masked_token_ids() == [7, *PADDING]
        assert max(sampled_ids(llm, n=2, max_tokens=4)) < 1000

    def test_a_trainer_that_streams_weights(self, llm):
        tokenizer = with_added_tokens(1000, "<a>")
        llm.update_vocab_mask(tokenizer)
        tokenizer.add_tokens(["<b>"])
        assert llm.get_masked_token_ids() == [7, *PADDING[1:]]
        llm.update_vocab_mask(tokenizer)
        # The rows of the new tokens are no longer optional.
        with pytest.raises(ValueError, match=r"\(1000, 128\), but"):
            reload(llm, weights_iterator=iter(make_weights(1000).items()))
        reload(llm, weights_iterator=iter(make_weights(1002).items()))
        assert llm.get_masked_token_ids() == [7, *PADDING[2:]]
        assert forced(llm, 1001) == "<b>"
        # As after sleep: the folder has the old tokenizer, and a stream will follow.
        reload(llm)
        assert forced(llm, 1001) == "<b>"
        llm.update_vocab_mask(with_added_tokens(1000, "<b>", "<a>"))
        assert forced(llm, 1001) == "<a>"

    def test_a_tokenizer_for_every_row_leaves_only_the_users_mask(self, llm, tmp_path):
        make_tokenizer(1032).save_pretrained(tmp_path)
        llm.update_vocab_mask(tmp_path)
        assert llm.get_masked_token_ids() == [7]

    def test_an_update_that_only_the_workers_see(self, llm, grown):
        llm.collective_rpc(lambda worker: worker.reload_weights(weights_path=grown))
        assert forced(llm, 1015)

    def test_what_is_no_tokenizer_changes_nothing(self, llm, tmp_path):
        with pytest.raises(ValueError, match="has no tokenizer files"):
            llm.update_vocab_mask(tmp_path / "missing")
        with pytest.raises(TypeError, match="tokenizer or its folder, got int"):
            llm.update_vocab_mask(1002)
        assert llm.get_masked_token_ids() == [7, *PADDING]


@pytest.mark.once
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"vocab_limit": "off"}, []),
        ({"vocab_limit": 1008}, PADDING[8:]),
        ({"skip_tokenizer_init": True}, PADDING[16:]),
    ],
)
def test_other_settings(padded, grown, options, expected):
    with engine(padded, **options) as llm:
        reload(llm, weights_path=grown)
        assert llm.get_masked_token_ids() == expected


@pytest.mark.once
def test_a_tokenizer_that_the_user_names_keeps_its_tokens(padded, grown, checkpoint):
    with engine(padded, tokenizer=checkpoint(1032, 1032, 1008)) as llm:
        reload(llm, weights_path=padded)
        assert llm.get_masked_token_ids() == PADDING[8:]
        reload(llm, weights_path=grown)
        assert llm.get_masked_token_ids() == PADDING[16:]


class Extension:
    def load_from(self, path):
        self.reload_weights(weights_path=path)


@pytest.mark.once
def test_the_async_engine_and_a_worker_extension(padded, grown, checkpoint):
    async def text_of(token_id):
        params = SamplingParams(max_tokens=1, allowed_token_ids=[token_id])
        (result,) = [each async for each in llm.generate(PROMPT, params, str(token_id))]
        return result.outputs[0].text

    async def use():
        assert await llm.get_masked_token_ids() == PADDING
        await llm.collective_rpc("reload_weights", kwargs={"weights_path": grown})
        assert await text_of(1015)
        await llm.collective_rpc("load_from", args=(checkpoint(1032, 1032, 1024),))
        assert all(await asyncio.gather(text_of(1022), text_of(1023)))
        await llm.update_vocab_mask(make_tokenizer(1020))
        assert await llm.get_masked_token_ids() == PADDING[20:]

    extension = {"worker_extension_cls": "v1.test_vocab_updates.Extension"}
    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(padded, **SMALL | extension))
    try:
        asyncio.run(use())
    finally:
        llm.shutdown()


@pytest.mark.gpu_runner
@pytest.mark.two_ranks
def test_a_rank_without_the_tokenizers_files_takes_the_first_ranks_mask(
    padded, grown, tmp_path
):
    for name, folder in (("start", padded), ("update", grown)):
        shutil.copytree(folder, tmp_path / f"{name}-0")
        ignore = shutil.ignore_patterns("tokenizer*")
        shutil.copytree(folder, tmp_path / f"{name}-1", ignore=ignore)
    command = [sys.executable, "-Pm", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    subprocess.run([*command, __file__, tmp_path], check=True)
    first, second = (json.loads((tmp_path / rank).read_text()) for rank in "01")
    assert first == second
    assert [masked for masked, _ in first] == [PADDING, PADDING[16:], PADDING[17:]]
    assert all(set(masked).isdisjoint(sampled) for masked, sampled in first)


def run_one_rank(folder):
    """Each rank has its own folders, as on nodes that share no disk."""
    rank, seen = os.environ["RANK"], []
    options = {"distributed_executor_backend": "external_launcher"}
    options |= {"tensor_parallel_size": 2, "skip_tokenizer_init": True}
    with engine(f"{folder}/start-{rank}", **options) as llm:
        seen.append([llm.get_masked_token_ids(), sorted(sampled_ids(llm, n=2))])
        reload(llm, weights_path=f"{folder}/update-{rank}")
        seen.append([llm.get_masked_token_ids(), sorted(sampled_ids(llm, n=2))])
        if rank == "1":  # It holds the last rows. A call on one rank must not hang.
            model_runner(llm).get_model().lm_head.weight.data[1016 - 544] *= 2
        sampled = sorted(sampled_ids(llm, n=2))
        seen.append([llm.get_masked_token_ids(), sampled])
    Path(folder, rank).write_text(json.dumps(seen))


if __name__ == "__main__":
    run_one_rank(sys.argv[1])
