"""The guarantees that a processor gets, in every way that the engine schedules."""

import asyncio
import itertools
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from engines import (
    NGRAM,
    PROMPT,
    SMALL,
    engine,
    engine_config,
    generate,
    greedy,
    metric,
    model_runner,
    run_together,
    wait_until,
)
from processors import (
    FAULTY,
    RECORDER,
    Counter,
    all_released,
    assert_one_call_per_token,
    faulty,
    lives,
    recorder,
    spec,
)
from scenarios import REFERENCE, check_faults, check_guarantees, expected
from vllm import SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.engine.protocol import StreamingInput
from vllm.entrypoints.generate.beam_search.online import BeamSearchOnlineMixin
from vllm.exceptions import VLLMValidationError
from vllm.logits_specs.v1.frontend.requests import LogitsSpecAdmission
from vllm.sampling_params import BeamSearchParams, StructuredOutputsParams
from vllm.v1.engine.async_llm import AsyncLLM

OPTIONS = {
    "allowed_logits_processors": [RECORDER, FAULTY],
    "block_size": 32,
    "disable_log_stats": False,
}


@pytest.fixture
def events(tmp_path):
    return tmp_path / "events"


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, padded):
        with engine(padded, max_num_batched_tokens=32, **OPTIONS) as llm:
            yield llm

    def test_guarantees(self, llm, events, runner):
        scheduling = llm.llm_engine.vllm_config.scheduler_config
        assert scheduling.async_scheduling == (runner == "gpu")
        check_guarantees(llm, events)

    def test_chunked_prefill_and_prefix_caching(self, llm, events):
        hits = metric(llm, "prefix_cache_hits")
        check_guarantees(llm, events, prompt=list(range(300, 400)), count=4)
        assert metric(llm, "prefix_cache_hits") > hits

    def test_faults(self, llm):
        check_faults(llm)

    def test_one_failed_sequence_of_several(self, llm):
        calls = itertools.count()
        outputs = generate(
            llm, n=3, logits_processors=[lambda _, x: 1 / next(calls) and x]
        )
        assert sorted(o.finish_reason for o in outputs) == ["error", "length", "length"]

    def test_an_abort_releases(self, llm, events):
        core = llm.llm_engine
        params = SamplingParams(max_tokens=100, logits_processors=[recorder(events)])
        core.add_request("0", {"prompt_token_ids": PROMPT}, params)
        for _ in range(3):
            core.step()
        assert not all_released(events)
        core.abort_request(["0"])
        greedy(llm, count=1)
        assert all_released(events)

    def test_resetting_the_prefix_cache_midway(self, llm, events):
        core, last = llm.llm_engine, {}
        specs = {"own": recorder(events), "mask": spec("regex", pattern="1234567")}
        for name, each in specs.items():
            params = SamplingParams(max_tokens=7, logits_processors=[each])
            core.add_request(name, {"prompt_token_ids": PROMPT}, params)
        for _ in range(3):
            core.step()
        assert llm.reset_prefix_cache(reset_running_requests=True)
        while core.has_unfinished_requests():
            last |= {result.request_id: result.outputs[0] for result in core.step()}
        assert_one_call_per_token(events, [(PROMPT, last["own"].token_ids)], REFERENCE)
        assert last["mask"].text == "1234567"

    def test_they_compose_in_list_order(self, llm):
        def lift(output_ids, logits):
            return logits.fill_(0).index_fill_(0, torch.tensor(500), 1)

        def negate(output_ids, logits):
            return -logits

        assert greedy(llm, count=1, logits_processors=[negate, lift]) == [500]
        assert greedy(llm, count=1, logits_processors=[lift, negate]) != [500]

    def test_they_see_penalties(self, llm):
        seen = []

        def watch(output_ids, logits):
            seen.append(float(logits[500]))
            return logits

        for penalty in (0, 1.5):
            options = {"allowed_token_ids": [500], "presence_penalty": penalty}
            greedy(llm, count=2, logits_processors=[watch], **options)
        assert seen[1] - seen[3] == pytest.approx(1.5, abs=1e-3)

    def test_none_revives_a_masked_id(self, llm):
        def revive(output_ids, logits):
            scores = torch.zeros_like(logits)
            scores[[1010, 500, 600, 700]] = torch.tensor([torch.inf, 3, 2, 1])
            return scores

        ban = spec("ban_tokens", ids=[500])
        allowed = {"allowed_token_ids": [1010, 700, 800]}
        assert greedy(llm, count=1, logits_processors=[revive]) == [500]
        assert greedy(llm, count=1, logits_processors=[ban, revive]) == [600]
        assert greedy(llm, count=1, logits_processors=[revive], **allowed) == [700]

    def test_with_structured_outputs(self, llm):
        (output,) = generate(
            llm,
            ignore_eos=False,
            structured_outputs=StructuredOutputsParams(choice=["bada", "kelo", "12"]),
            logits_processors=[spec("regex", pattern="[e-z]+")],
        )
        assert (output.text, output.finish_reason) == ("kelo", "stop")

    def test_beam_search_refuses_them_and_runs_without(self, llm):
        prompts = [{"prompt_token_ids": PROMPT}]
        params = BeamSearchParams(beam_width=2, max_tokens=2, ignore_eos=True)
        params.logits_processors = [spec("ban_tokens", ids=[5])]
        with pytest.raises(ValueError, match="not supported with beam search"):
            llm.beam_search(prompts, params)
        params.logits_processors = []
        (result,) = llm.beam_search(prompts, params)
        assert [len(beam.tokens) for beam in result.sequences] == [len(PROMPT) + 2] * 2

    def test_a_batch_without_one_runs_no_tensor_operation(self, llm):
        """Neither a copy nor a sync, even while another request has a processor."""
        operations = []

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                operations[-1] += 1
                return func(*args, **(kwargs or {}))

        stage = model_runner(llm).logits_specs
        apply = stage.apply

        def watched(logits, ctx):
            operations.append(0)
            with Watch():
                return apply(logits, ctx)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(stage, "apply", watched)
            greedy(llm, count=2)
            assert not operations  # The sampler skips its copy of the logits, too.
            with_one = {"max_tokens": 1, "logits_processors": [Counter()]}
            run_together(llm, (PROMPT, with_one), (PROMPT, {"temperature": 0.5}))
        assert operations[0] > 0 and operations[-1] == 0


@pytest.mark.gpu_runner
def test_a_dropped_step_keeps_its_processed_logprob(padded):
    """Async scheduling has a step in flight when the prefix cache is reset."""
    calls = []

    def two_alike(output_ids, logits):
        calls.append(len(output_ids))
        return logits.fill_(-torch.inf).index_fill_(0, torch.tensor([300, 301]), 0)

    params = SamplingParams(max_tokens=7, logprobs=0, logits_processors=[two_alike])
    with engine(padded, logprobs_mode="processed_logprobs") as llm:
        core, results = llm.llm_engine, []
        core.add_request("0", {"prompt_token_ids": PROMPT}, params)
        for _ in range(3):
            core.step()
        assert llm.reset_prefix_cache(reset_running_requests=True)
        while core.has_unfinished_requests():
            results += core.step()
    assert calls == list(range(7))
    assert results[-1].outputs[0].cumulative_logprob == pytest.approx(7 * math.log(0.5))


def test_preemption(padded, events):
    options = OPTIONS | {"num_gpu_blocks_override": 6, "max_model_len": 64}
    prompts = [list(range(first, first + 29)) for first in (300, 400, 500, 600)]
    with engine(padded, **options) as llm:
        request = {"logits_processors": [recorder(events)], "max_tokens": 8}
        results = run_together(llm, *((prompt, request) for prompt in prompts))
        assert (preemptions := metric(llm, "num_preemptions")) > 0

        masks = [spec("ban_tokens", ids=[5]), spec("regex", pattern="1234567")]
        request = {"logits_processors": masks, "max_tokens": 8}
        masked = run_together(llm, *((prompt, request) for prompt in prompts))
        assert metric(llm, "num_preemptions") > preemptions
    assert [output.text for (output,) in masked] == ["1234567"] * 4
    outputs = [output.token_ids for (output,) in results]
    assert_one_call_per_token(events, zip(prompts, outputs, strict=True), REFERENCE)


@pytest.mark.gpu_runner
def test_speculation(padded, events):
    with engine(padded, speculative_config=dict(NGRAM), **OPTIONS) as llm:
        # With two tokens to choose from, drafts are made and would often be right.
        prompt = [300, 301, 301, 300, 300, 301, 300]
        check_guarantees(llm, events, prompt, among=[300, 302], count=8)
        assert metric(llm, "spec_decode_num_draft_tokens") > 0

        accepted = metric(llm, "spec_decode_num_accepted_tokens")
        plain = {"allowed_token_ids": [300]}
        run_together(
            llm, ([300] * 5, plain), (prompt, {"logits_processors": [Counter()]})
        )
        assert metric(llm, "spec_decode_num_accepted_tokens") > accepted
        check_faults(llm, ["raise", "nan"])


def test_async_llm_in_other_processes(padded, events, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
    names = map(str, itertools.count())

    async def run(llm, *processors, **options):
        options = {"max_tokens": 4, "logits_processors": list(processors)} | options
        params, ids = SamplingParams(**options), {}
        async for result in llm.generate(
            {"prompt_token_ids": PROMPT}, params, next(names)
        ):
            ids |= {output.index: list(output.token_ids) for output in result.outputs}
        return list(ids.values())

    async def scenario(llm):
        recorded, live, closure, failed, plain = await asyncio.gather(
            run(llm, recorder(events), n=2),
            run(llm, Counter(), n=2),
            run(llm, lambda _, logits: logits.index_fill_(0, torch.tensor(7), 1e9)),
            run(llm, faulty("raise"), n=2),
            run(llm, temperature=0),
            return_exceptions=True,
        )
        assert_one_call_per_token(
            events, [(PROMPT, ids) for ids in recorded], REFERENCE
        )
        assert live == [[300, 301, 302, 303]] * 2 and closure == [[7] * 4]
        assert isinstance(failed, VLLMValidationError) and "ZeroDivision" in str(failed)
        assert plain == [expected(count=4)]

        task = asyncio.create_task(run(llm, recorder(events), max_tokens=250))
        await asyncio.to_thread(wait_until, lambda: len(lives(events)) == 3)
        task.cancel()
        await asyncio.to_thread(wait_until, lambda: all_released(events))

        async def chunks():
            yield StreamingInput({"prompt_token_ids": PROMPT})

        params = SamplingParams(logits_processors=[recorder(events)])
        with pytest.raises(ValueError, match="not supported with streaming input"):
            await anext(llm.generate(chunks(), params, "stream"))

        searcher = BeamSearchOnlineMixin()
        searcher.engine_client, searcher.renderer = llm, llm.renderer
        beams = BeamSearchParams(beam_width=2, max_tokens=2)
        beams.logits_processors = params.logits_processors
        prompt = {"type": "token", "prompt_token_ids": PROMPT}
        with pytest.raises(ValueError, match="not supported with beam search"):
            await anext(searcher.beam_search(prompt, "beams", beams))

    async def main():
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs(padded, **SMALL | OPTIONS))
        try:
            await scenario(llm)
        finally:
            llm.shutdown()

    asyncio.run(main())


@pytest.mark.once
class TestRefusedByName:
    PARAMS = SamplingParams(logits_processors=[spec("ban_tokens", ids=[5])])

    @pytest.mark.parametrize(
        ("setting", "value", "name"),
        [
            ("enable_batch_sharded_sampling", True, "batch-sharded sampling"),
            ("prefill_context_parallel_size", 2, "prefill context parallelism"),
        ],
    )
    def test_layouts_that_cannot_start_on_a_cpu(self, padded, setting, value, name):
        config = engine_config(padded)
        setattr(config.parallel_config, setting, value)
        with pytest.raises(ValueError, match=f"not supported with {name}"):
            LogitsSpecAdmission(config).admit(self.PARAMS)

    def test_diffusion(self, padded):
        config = engine_config(padded)
        config.model_config.hf_config.canvas_length = 16
        vars(config.model_config).pop("is_diffusion", None)
        assert config.model_config.is_diffusion
        with pytest.raises(ValueError, match="not supported with diffusion"):
            LogitsSpecAdmission(config).admit(self.PARAMS)
