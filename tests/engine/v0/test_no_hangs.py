import asyncio
import random

import pytest

from async_engines import async_engine
from engines import PROMPT, answer, engine, generate, greedy
from scenarios import expected
from vllm import SamplingParams

SIXTEEN_BLOCKS = {"num_gpu_blocks_override": 16, "max_num_seqs": 4}


def ids(count):
    return list(range(300, 300 + count))


def finish(llm, *requests):
    """As `run_together`, but a hang fails at once: each step must gain something."""
    core, ended = llm.llm_engine, {}
    for name, (prompt, options) in enumerate(requests):
        params = SamplingParams(**{"max_tokens": 6, "temperature": 0} | options)
        core.add_request(str(name), None, params, prompt)
    for _ in range(
        3 * sum(options.get("max_tokens", 6) + 2 for _, options in requests)
    ):
        ended |= {int(r.request_id): r.outputs for r in core.step() if r.finished}
        if not core.has_unfinished_requests():
            return [ended[name] for name in range(len(requests))]
    pytest.fail("A request hangs.")


def test_a_prompt_above_the_watermark(checkpoint):
    model = checkpoint(1000, 1000, 1000, max_position_embeddings=1600)
    with engine(model, num_gpu_blocks_override=100) as llm:
        (output,) = generate(llm, [300] * 1590)
    assert output.finish_reason == "error"
    for part in ("1590 tokens", "1584 available", "Shorten the prompt"):
        assert part in output.stop_reason


def test_a_prompt_above_the_context(padded):
    with engine(padded) as llm:
        (output,) = generate(llm, ids(300))
    assert "300 tokens, but max_model_len is 256" in output.stop_reason


def test_more_sequences_than_max_num_seqs(checkpoint):
    with engine(checkpoint(1000, 1000, 1000), **SIXTEEN_BLOCKS) as llm:
        with pytest.raises(ValueError, match="5 sequences.*max_num_seqs is 4"):
            finish(llm, (PROMPT, {"best_of": 5, "temperature": 1}))
        with pytest.raises(ValueError, match="prompt is empty"):
            llm.generate(prompt_token_ids=[PROMPT, []], use_tqdm=False)
        assert len(greedy(llm)) == 8


@pytest.mark.parametrize(("swap", "cause"), [(1, "Lower n"), (0, "Raise swap_space")])
def test_a_group_that_outgrows_the_cache(padded, swap, cause):
    large = {"n": 4, "temperature": 1, "max_tokens": 100, "ignore_eos": True}
    with engine(padded, swap_space=swap, **SIXTEEN_BLOCKS) as llm:
        failed, (behind,) = finish(llm, (ids(100), large), (PROMPT, {}))
    assert all(o.finish_reason == "error" and cause in o.stop_reason for o in failed)
    assert behind.token_ids == expected()


def test_the_async_engine_goes_on_after_a_request_preempts_itself(padded):
    with async_engine(padded, **SIXTEEN_BLOCKS) as (_, run):
        ((output,),) = run((ids(200), {"max_tokens": 55, "ignore_eos": True}))
    assert output.token_ids == expected(ids(200), 55)


@pytest.mark.parametrize("stream", [False, True])
def test_over_http(server, stream):
    reply = server.complete(n=9, stream=stream)
    assert reply.status_code == 400 and "max_num_seqs is 8" in reply.text
    assert server.complete().is_success


def test_echo(server):
    assert (
        server.complete("bada", echo=True)
        .json()["choices"][0]["text"]
        .startswith("bada")
    )


@pytest.mark.parametrize(
    "body",
    [
        {"logprobs": 2000},
        {"seed": 2**64},
        {"temperature": 1e39},
        {
            "length_penalty": -1000,
            "use_beam_search": True,
            "best_of": 2,
            "temperature": 0,
        },
    ],
)
def test_a_value_that_would_end_the_engine(server, body):
    reply = server.complete(**body)
    assert reply.status_code == 400 and f"{next(iter(body))} must be" in reply.text
    assert server.complete().is_success


def test_prompt_logprobs_survive_preemption(padded):
    params = SamplingParams(max_tokens=60, ignore_eos=True, prompt_logprobs=1)
    with engine(padded, **SIXTEEN_BLOCKS) as llm:
        results = answer(llm, [ids(80)] * 2, [params] * 2)
    for result in results:
        assert (len(result.prompt_logprobs), len(result.outputs[0].token_ids)) == (
            80,
            60,
        )


def test_an_abort_during_admission(padded, monkeypatch):
    async def scenario(llm):
        async def admit(ids, params):
            await llm.abort("0")
            llm._request_tracker.get_new_and_finished_requests()  # As a busy loop does.
            return params

        monkeypatch.setattr(llm, "admit", admit)
        return [
            result async for result in llm.generate(None, SamplingParams(), "0", PROMPT)
        ]

    with async_engine(padded) as (llm, _):
        assert asyncio.run(scenario(llm)) == []


def draw(seed):
    rng, requests = random.Random(seed), []
    options = {
        "num_gpu_blocks_override": rng.randint(6, 12),
        "max_model_len": 96,
        "max_num_seqs": rng.randint(4, 8),
        "swap_space": rng.choice([0, 1, 1]),
    }
    for _ in range(rng.randint(1, 5)):
        own = {"n": rng.randint(1, 4), "max_tokens": rng.randint(1, 60)}
        own |= {"temperature": 1, "seed": seed, "ignore_eos": rng.random() < 0.7}
        own["prompt_logprobs"] = rng.choice([None, 1])
        if own["n"] > 1 and rng.random() < 0.3:
            own |= {"use_beam_search": True, "temperature": 0, "seed": None}
        requests.append((ids(rng.randint(1, 100)), own))
    return options, [*requests, (PROMPT, {})]


def assert_all_ended(core, results):
    for outputs in results:
        if isinstance(outputs, Exception):
            assert isinstance(outputs, ValueError) and "tokens" in str(outputs)
            continue
        for output in outputs:
            assert output.finish_reason in ("stop", "length") or output.stop_reason
    assert results[-1][0].token_ids == expected()
    blocks = core.scheduler.block_manager
    assert blocks.get_num_free_gpu_blocks() == blocks.num_total_gpu_blocks
    assert blocks.get_num_free_cpu_blocks() == blocks.num_total_cpu_blocks


@pytest.mark.parametrize("seed", range(20))
def test_every_request_ends(padded, seed):
    options, requests = draw(seed)
    with engine(padded, **options) as llm:
        assert_all_ended(llm.llm_engine, finish(llm, *requests))


@pytest.mark.parametrize("seed", range(20, 40))
def test_every_async_request_ends(padded, seed):
    options, requests = draw(seed)
    with async_engine(padded, **options) as (llm, run):
        assert_all_ended(llm.engine, run(*requests))
