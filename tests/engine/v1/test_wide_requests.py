"""A request with many sequences, on its way from `AsyncLLM` to the engine core."""

import asyncio
import copy
import random

import pytest

from costly import endless_for_xgrammar
from engines import PROMPT, SMALL, engine_config
from processors import spec
from vllm import CompletionOutput, RequestOutput, SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.engine.protocol import StreamingInput
from vllm.exceptions import GenerationError, RetryableRequestError, VLLMValidationError
from vllm.logits_specs.v1.frontend.requests import LogitsSpecAdmission
from vllm.logits_specs.v1.frontend.transport import SpecReceiver, pack_specs
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.output_processor import RequestOutputCollector
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

pytestmark = pytest.mark.once

ALLOW = spec("allow_tokens", ids=list(range(300, 1000)))


class Wire:
    """One front end's way to several engine cores."""

    def __init__(self):
        self.cores = {"first": SpecReceiver(), "second": SpecReceiver()}

    def encode(self, params, core):
        request = EngineCoreRequest("0", None, None, params, None, 0, None, None, None)
        return MsgpackEncoder().encode(pack_specs(request, self, core))

    def has_sent_specs(self, params, core="first"):
        """Whether the message had them. The core must get them either way."""
        frames = self.encode(params, core)
        packed = MsgpackDecoder(EngineCoreRequest).decode(frames).sampling_params
        arrived = self.cores[core].unpack(packed.logits_processors, 0)
        assert arrived == [ALLOW] and arrived.key == params.logits_processors.key
        return len(frames[0]) > 1000


def test_specs_go_once_to_each_core(padded):
    admit = LogitsSpecAdmission(engine_config(padded)).admit
    wire = Wire()
    first, lost, *others = (
        admit(SamplingParams(logits_processors=[ALLOW])) for _ in range(20)
    )
    cores = ["first", "first", "second", "first", "second"]
    assert [wire.has_sent_specs(first, core) for core in cores] == [1, 0, 1, 0, 0]
    assert all(map(wire.has_sent_specs, others))
    assert wire.has_sent_specs(first), "Both ends have forgotten it."

    wire.encode(lost, "first")
    with pytest.raises(RetryableRequestError):
        wire.has_sent_specs(lost)
    assert not wire.has_sent_specs(first)


@pytest.fixture(scope="module")
def run(thinker):
    """Runs a coroutine function with the one `AsyncLLM` of these tests."""

    async def start():
        options = SMALL | {"reasoning_parser": "qwen3"}
        return AsyncLLM.from_engine_args(AsyncEngineArgs(thinker, **options))

    with asyncio.Runner() as runner:
        llm = runner.run(start())
        try:
            yield lambda work: runner.run(work(llm))
        finally:
            llm.shutdown()


async def last_output(llm, name, keywords=None, **options):
    params = SamplingParams(**{"max_tokens": 1} | options)
    prompt = {"type": "token", "prompt_token_ids": PROMPT}
    async for output in llm.generate(prompt, params, name, **keywords or {}):
        last = output
    return last


@pytest.mark.parametrize("registered", [1, 4000], ids=["registering", "sending"])
def test_an_abort_while_it_takes_turns_reaches_every_sequence(run, registered):
    async def work(llm):
        options = {"max_tokens": 200, "ignore_eos": True, "n": 4000}
        options["output_kind"] = RequestOutputKind.FINAL_ONLY
        wide = asyncio.create_task(last_output(llm, "wide", **options))
        while llm.get_num_unfinished_requests() < registered:
            await asyncio.sleep(0)
        assert registered > 1 or llm.get_num_unfinished_requests() < 4000
        await llm.abort("wide")
        outputs = (await wide).outputs
        assert [each.finish_reason for each in outputs] == ["abort"] * 4000
        # A sequence that the core had kept would hold this one up for many minutes.
        await asyncio.wait_for(last_output(llm, "next"), 60)
        assert not llm.get_num_unfinished_requests()

    run(work)


def test_outputs_that_pile_up_are_merged_by_index(run):
    async def work(llm):
        params = SamplingParams(n=100, max_tokens=3, ignore_eos=True)
        params.output_kind = RequestOutputKind.DELTA
        queue = await llm.add_request("slow", {"prompt_token_ids": PROMPT}, params)
        while llm.get_num_unfinished_requests():
            await asyncio.sleep(0.05)
        return queue.get_nowait().outputs

    lengths = [(each.index, len(each.token_ids)) for each in run(work)]
    assert sorted(lengths) == [(index, 3) for index in range(100)]


def test_an_operator_sets_the_number_of_sequences(run, monkeypatch):
    monkeypatch.setenv("VLLM_MAX_REQUEST_SEQUENCES", "4")
    with pytest.raises(VLLMValidationError, match="5 sequences.*the limit is 4"):
        run(lambda llm: last_output(llm, "five", n=5))
    assert run(lambda llm: last_output(llm, "four", n=4)).finished


def test_a_failure_in_the_cores_preprocessing_has_its_cause(run):
    """Upstream builds the reasoning parser within the step."""
    keywords = {"reasoning_parser_kwargs": {"tokenizer": "twice"}}
    options = {"structured_outputs": StructuredOutputsParams(regex="a")}
    with pytest.raises(GenerationError, match="TypeError.*tokenizer"):
        run(lambda llm: last_output(llm, "wrong", keywords, **options))
    assert run(lambda llm: last_output(llm, "right", **options)).finished


def test_streaming_input_leaves_the_loop_free_during_a_trial(run):
    costly = StructuredOutputsParams(json=endless_for_xgrammar())

    async def chunks():
        yield StreamingInput({"prompt_token_ids": PROMPT})

    async def work(llm):
        outputs = llm.generate(
            chunks(), SamplingParams(structured_outputs=costly), "in"
        )
        waiting = asyncio.ensure_future(anext(outputs))
        assert (await last_output(llm, "meanwhile")).finished and not waiting.done()
        waiting.cancel()

    run(work)


@pytest.mark.parametrize(
    "kind", [RequestOutputKind.DELTA, RequestOutputKind.CUMULATIVE]
)
def test_waiting_outputs_merge_as_upstream_merges_them(kind):
    draw = random.Random(0)
    collector = RequestOutputCollector(kind, "wide")

    def output(step):
        completions = [
            CompletionOutput(index, f"{step} ", [step], None, None)
            for index in draw.sample(range(200), draw.randint(1, 3))
        ]
        return RequestOutput("wide", None, [], None, completions, finished=False)

    for _ in range(2):
        outputs = [output(step) for step in range(300)]
        expected, *later = copy.deepcopy(outputs)
        for each in later:
            expected.add(each, aggregate=kind == RequestOutputKind.DELTA)
        for each in outputs:
            collector.put(each)
        merged = collector.get_nowait()
        assert len(merged.outputs) > 100 and merged.outputs == expected.outputs
        assert vars(merged).keys() == vars(expected).keys()
