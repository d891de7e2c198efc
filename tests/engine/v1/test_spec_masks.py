"""Constraints that the core computes, and token lists: no waiting, and drafts."""

import json
import re
import sys
import threading
from collections import Counter
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import save_file
from torch.overrides import TorchFunctionMode

from checkpoints import EOS, make_tokenizer
from engines import (
    BIAS_WITH_DRAFTS,
    NGRAM,
    PROMPT,
    engine,
    generate,
    greedy,
    metric,
    model_runner,
    run_together,
)
from processors import spec
from scenarios import REFERENCE, expected
from vllm import SamplingParams
from vllm.constraints.compile.libraries.llguidance import LLGuidance
from vllm.logits_specs.v1.worker import masked
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.sched.interface import PauseState

TOKENIZER = make_tokenizer(1000)
SEVEN, Z = TOKENIZER.convert_tokens_to_ids(["7", "z"])
DIGITS = spec("regex", pattern="[0-9]{20}")
AS_ON_STOCK = {"structured_outputs": StructuredOutputsParams(regex="[0-9]{20}")}
ALLOW, BAN = spec("allow_tokens", ids=[SEVEN, Z, EOS]), spec("ban_tokens", ids=[SEVEN])


def unchanged(output_ids, logits):
    return logits


def having(*processors, **options):
    return PROMPT, {"logits_processors": list(processors)} | options


class TestWithoutSpeculation:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, padded):
        with engine(padded) as llm:
            yield llm

    @pytest.mark.gpu_runner
    @pytest.mark.since("0.36.0")
    def test_a_step_takes_one_of_the_mask_buffers_at_most(self, llm, monkeypatch):
        """A GPU reads them later, and there is only one for each step in flight."""
        runner, steps = model_runner(llm), []
        pool, sample = runner.structured_outputs_worker.grammar_bitmask, runner.sample
        copy = Mock(wraps=pool.copy_to_uva)

        def counted(*args, **kwargs):
            before, result = copy.call_count, sample(*args, **kwargs)
            steps.append(copy.call_count - before)
            return result

        monkeypatch.setattr(pool, "copy_to_uva", copy)
        monkeypatch.setattr(runner, "sample", counted)
        _, (listed,) = run_together(llm, (PROMPT, AS_ON_STOCK), having(ALLOW))
        assert {*listed.token_ids} <= {SEVEN, Z, EOS} and max(steps) == 1

    def test_raw_logprobs_do_not_show_the_mask(self, llm):
        raw = REFERENCE(torch.tensor([PROMPT])).logits[0, -1, :1000].log_softmax(0)
        results = run_together(
            llm, having(DIGITS, logprobs=0), having(ALLOW, logprobs=0)
        )
        for (output,) in results:
            first = output.token_ids[0]
            logprob = output.logprobs[0][first].logprob
            assert logprob == pytest.approx(float(raw[first]), abs=1e-3)

    def test_a_constraint_keeps_its_place_in_the_list(self, llm):
        left = []

        def count(output_ids, logits):
            left.append(int(logits.isfinite().sum()))
            return logits

        only_7 = spec("choice", choices=["7"])
        greedy(llm, count=1, logits_processors=[count, DIGITS, count, only_7, count])
        # Each digit is a token, and a byte too.
        assert left == [1000, 20, 2]

    def test_beside_requests_with_structured_outputs(self, llm):
        letters = {"structured_outputs": StructuredOutputsParams(regex="z{20}")}
        (z,), (digits,), (plain,), (z_again,) = run_together(
            llm, (PROMPT, letters), having(DIGITS), (PROMPT, {}), (PROMPT, letters)
        )
        assert z.text == z_again.text == "z" * 6 and digits.text.isdigit()
        assert list(plain.token_ids) == expected()

    def test_the_processor_that_leaves_no_token_is_named(self, llm):
        check_no_token_left(llm)

    def test_an_empty_row_is_noticed_if_the_constraint_allows_token_0(self, llm):
        """That is what the sampler answers for such a row."""
        grammar = spec("grammar", grammar="start: <unk>")
        (output,) = generate(llm, logits_processors=[grammar], allowed_token_ids=[Z])
        assert "left no token" in output.stop_reason and not output.token_ids

    def test_others_go_on_while_a_constraint_compiles(self, llm, monkeypatch):
        may_end, build, calls = threading.Event(), LLGuidance.build, []

        def held_up(library, source):
            calls.append(name := "slow" if "slow" in source.unpack().text else "quick")
            assert name != "slow" or may_end.wait(60)
            return build(library, source)

        monkeypatch.setattr(LLGuidance, "build", held_up)
        core, done = llm.llm_engine, {}
        for name, pattern, n in (("slow", "slow", 20), ("quick", "quick", 1)):
            regex = spec("regex", pattern=pattern)
            params = SamplingParams(n=n, logits_processors=[regex])
            core.add_request(name, {"prompt_token_ids": PROMPT}, params)
        while core.has_unfinished_requests():
            for result in core.step():
                done[result.request_id] = result.finished
                assert result.request_id == "quick" or may_end.is_set()
            if done.get("quick"):
                may_end.set()
        assert done == {"slow": True, "quick": True}
        assert sorted(calls) == ["quick", "slow"]

    @pytest.mark.parametrize("where", ["masks", "chain"])
    def test_running_out_of_memory_fails_only_those_requests(
        self, llm, monkeypatch, where
    ):
        def no_memory(*args):
            raise torch.OutOfMemoryError("CUDA out of memory")

        if where == "masks":
            monkeypatch.setattr(masked, "mark_empty_rows", no_memory)
            request = having(ALLOW, DIGITS)
        else:
            monkeypatch.setattr(
                "vllm.logits_specs.runtime.chain.apply_masks", no_memory
            )
            request = having(unchanged, DIGITS)
        (failed,), (bystander,) = run_together(llm, request, (PROMPT, {}))
        assert failed.finish_reason == "error" and "out of memory" in failed.stop_reason
        assert list(bystander.token_ids) == expected()

    @pytest.mark.gpu_runner
    def test_a_constraint_alone_spares_the_samplers_copy(self, llm, monkeypatch):
        """The sampler copies the logits before it calls any stage."""
        stage, calls = model_runner(llm).logits_specs, []
        apply = stage.apply
        monkeypatch.setattr(stage, "apply", lambda *a: calls.append(1) or apply(*a))
        ((alone,),) = run_together(llm, having(DIGITS))
        assert alone.text.isdigit() and not calls
        ((scored,),) = run_together(llm, having(DIGITS, logprobs=0))
        assert scored.text == alone.text and calls

    @pytest.mark.gpu_runner
    def test_nothing_more_comes_to_the_host(self, llm):
        check_transfers(llm)


def check_no_token_left(llm):
    seven, letters = spec("choice", choices=["7"]), spec("regex", pattern="7[a-y]+")
    cases = {
        "[1] (regex)": [having(ALLOW, letters), having(DIGITS, letters)],
        "[1] (allow_tokens)": [having(letters, ALLOW)],
        "[0] (choice)": [having(seven, BAN, allowed_token_ids=[Z])],
        "[1] (ban_tokens)": [having(spec("allow_tokens", ids=[SEVEN]), BAN)],
        "[0] (ban_tokens)": [having(BAN, allowed_token_ids=[SEVEN])],
        "[0] (allow_tokens)": [
            having(ALLOW, structured_outputs=StructuredOutputsParams(regex="7[a-y]"))
        ],
    }
    if BIAS_WITH_DRAFTS or not llm.llm_engine.vllm_config.speculative_config:
        cases["[0] (choice)"].append(having(seven, logit_bias={EOS: -torch.inf}))
    for label, requests in cases.items():
        (bystander,), *results = run_together(llm, (PROMPT, {}), *requests)
        assert list(bystander.token_ids) == expected()
        for (output,) in results:
            assert output.finish_reason == "error" and output.text in ("", "7")
            assert output.stop_reason.startswith(f"logits_processors{label}: left no")


class Transfers(TorchFunctionMode):
    """Counts the calls by which vLLM would bring a device's tensor to the host."""

    NAMES = {"tolist", "item", "cpu", "numpy", "nonzero", "__array__", "__bool__"}
    NAMES |= {"__int__", "__float__", "__index__", "masked_select", "unique"}

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, caller = func.__name__, sys._getframe(1)
        # Triton's interpreter, which stands in for the GPU, is no such caller.
        while caller.f_globals["__name__"].startswith("torch"):
            caller = caller.f_back
        by_mask = name in ("__getitem__", "__setitem__") and (
            getattr(args[1], "dtype", None) == torch.bool
        )
        to_host = name == "to" and any(arg == "cpu" for arg in args if type(arg) is str)
        is_vllm = caller.f_globals["__name__"].startswith("vllm")
        if is_vllm and (name in self.NAMES or by_mask or to_host):
            name += " without waiting" * bool((kwargs or {}).get("non_blocking"))
            self.calls[caller.f_code.co_qualname, name] += 1
        return func(*args, **(kwargs or {}))


def transfers_in_worker(llm, *requests):
    """Each place that transfers, with the most calls from it in one step."""
    runner = model_runner(llm)
    most, sample = Counter(), runner.sample_tokens

    def counted(grammar_output):
        nonlocal most
        with Transfers() as transfers:
            output = sample(grammar_output)
        most |= transfers.calls
        return output

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "sample_tokens", counted)
        results = run_together(llm, *requests)
    assert all(output.finish_reason != "error" for (output,) in results)
    return most


def check_transfers(llm):
    in_worker = partial(transfers_in_worker, llm)
    plain = in_worker((PROMPT, {"ignore_eos": True}))
    assert in_worker(having(ALLOW, min_tokens=3), having(BAN)) == plain
    constrained = [having(DIGITS), having(BAN, DIGITS), having(DIGITS, min_tokens=2)]
    constrained.append(having(BAN, **AS_ON_STOCK))
    assert in_worker(*constrained, having(BAN)) == in_worker((PROMPT, AS_ON_STOCK))
    assert in_worker(having(unchanged)) > plain


@pytest.mark.gpu_runner
class TestSpeculation:
    ZS = {"max_tokens": 24}
    CASES = {
        "regex": [spec("regex", pattern="z{30}")],
        "allow_tokens": [spec("allow_tokens", ids=[Z])],
        "ban_tokens": [spec("ban_tokens", ids=list(set(range(1000)) - {Z, SEVEN}))],
        "both": [spec("allow_tokens", ids=[Z, SEVEN]), spec("regex", pattern="[a-z]+")],
        "two constraints": [
            spec("regex", pattern="[z7]+"),
            spec("regex", pattern="z{30}"),
        ],
        "no rollback": [
            spec("grammar", grammar='start: zs "7"\nzs[max_tokens=9]: /z{9,}/')
        ],
        "a set": [
            spec(
                "json_schema",
                schema={"type": "array", "items": {"enum": ["z" * 12, "z" * 13]}}
                | {"uniqueItems": True, "minItems": 2},
                whitespace_pattern="",
            )
        ],
        "GBNF": [spec("grammar", grammar='root ::= "z"{9,} "z7" | "(" root ")"')],
        "an end": [spec("regex", pattern="z{6}7z{2}")],
    }

    @pytest.fixture(scope="class")
    @classmethod
    def unspeculated(cls, padded):
        with engine(padded) as llm:
            requests = (having(*each, **cls.ZS) for each in cls.CASES.values())
            results = run_together(llm, *requests)
        return {
            name: o.token_ids for name, (o,) in zip(cls.CASES, results, strict=True)
        }

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, padded, unspeculated):
        options = {"speculative_config": dict(NGRAM), "disable_log_stats": False}
        with engine(padded, **options) as llm:
            yield llm

    def accepted(self, llm, *requests):
        """The completions, and how many of their tokens were drafts."""
        before = metric(llm, "spec_decode_num_accepted_tokens")
        outputs = [output for (output,) in run_together(llm, *requests)]
        return outputs, metric(llm, "spec_decode_num_accepted_tokens") - before

    @pytest.mark.parametrize("case", CASES)
    def test_drafts_are_accepted_and_the_text_is_the_same(
        self, llm, unspeculated, case
    ):
        (output,), accepted = self.accepted(llm, having(*self.CASES[case], **self.ZS))
        assert output.finish_reason != "error" and accepted > 0
        assert output.token_ids == unspeculated[case]

    def test_drafts_are_masked_after_a_pause(self, llm):
        """The request comes back with its drafts, and with no step in flight."""
        params = SamplingParams(temperature=0, logits_processors=self.CASES["regex"])
        core, results = llm.llm_engine, []
        scheduler = core.engine_core.engine_core.scheduler
        core.add_request("paused", {"prompt_token_ids": PROMPT}, params)
        while core.has_unfinished_requests():
            for state in (PauseState.UNPAUSED, PauseState.PAUSED_ALL):
                scheduler.set_pause_state(state)
                results += [*core.step(), *core.step(), *core.step()]
        scheduler.set_pause_state(PauseState.UNPAUSED)
        assert results[-1].outputs[0].text == "z" * 16

    def test_as_many_as_with_structured_outputs(self, llm):
        stock = {"structured_outputs": StructuredOutputsParams(regex="z{30}")}
        (ours,), accepted = self.accepted(llm, having(*self.CASES["regex"], **self.ZS))
        (theirs,), on_stock = self.accepted(llm, (PROMPT, stock | self.ZS))
        assert ours.token_ids == theirs.token_ids and accepted == on_stock > 12

    def test_a_token_list_beside_structured_outputs(self, llm):
        stock = {"structured_outputs": StructuredOutputsParams(regex="[a-z]{30}")}
        (output,), accepted = self.accepted(llm, having(ALLOW, **stock, **self.ZS))
        assert output.text == "z" * 24 and accepted > 12

    @pytest.mark.since("0.35.0")  # For logit_bias under speculation.
    def test_a_rejected_draft_may_lead_nowhere(self, llm):
        """After `z`, the draft is `a`. Both allow it, and then no token in common."""
        a, b, c = TOKENIZER.convert_tokens_to_ids(["a", "b", "c"])
        both = [spec("regex", pattern="z(ab|c)"), spec("regex", pattern="z(aa|c)")]
        _, options = having(*both, logit_bias={Z: 50, c: 90})
        ((output,),) = run_together(llm, ([b, Z, a, b, Z, a, b, b], options))
        assert (output.text, output.finish_reason) == ("zc", "stop")

    def test_when_drafts_are_verified_in_chunks(self, llm, unspeculated, monkeypatch):
        rows = "vllm.v1.worker.gpu.spec_decode.rejection_sampler.MAX_CHUNK_BYTES"
        monkeypatch.setattr(rows, 9 * 1032 * 4)
        requests = [having(*each, **self.ZS) for each in self.CASES.values()]
        outputs, accepted = self.accepted(llm, *requests)
        assert [output.token_ids for output in outputs] == list(unspeculated.values())
        assert accepted > 0

    def test_several_random_sequences(self, llm):
        before = metric(llm, "spec_decode_num_accepted_tokens")
        pattern = spec("regex", pattern="(77|zz){6}")
        options = {"n": 4, "seed": 0, "temperature": 2}
        options |= {"max_tokens": 13, "ignore_eos": False}
        outputs = generate(llm, logits_processors=[ALLOW, pattern], **options)
        assert all(re.fullmatch("(77|zz){6}", output.text) for output in outputs)
        assert len({output.text for output in outputs}) > 1
        assert metric(llm, "spec_decode_num_accepted_tokens") > before

    def test_drafts_neither_repeat_an_element_nor_lose_an_optional_key(self, llm):
        """The drafts come from the first key or item, so they propose it again."""
        words = {"type": "string", "pattern": "^z{6,7}$"}
        named = {"properties": {"a": {}, "zzzzzz": {}}, "required": ["zzzzzz"]}
        cases = [
            ({"items": words, "uniqueItems": True}, r'\["z{6}", "z{6,7}"\]'),
            ({"type": "object"}, r'\{"z{6}": 1, "z{6,7}": 1\}'),
            (named, r'\{"z{6}": 1, "a": 1\}'),
        ]
        right = [["z" * 6, "z" * 7], ["z" * 6, "z" * 7], ["z" * 6, "a"]]
        before = metric(llm, "spec_decode_num_accepted_tokens")
        options = {"n": 3, "seed": 0, "max_tokens": 40, "ignore_eos": False}
        for (schema, pattern), elements in zip(cases, right, strict=True):
            both = [spec("json_schema", schema=schema), spec("regex", pattern=pattern)]
            outputs = generate(llm, logits_processors=both, **options)
            assert [list(json.loads(o.text)) for o in outputs] == [elements] * 3
        assert metric(llm, "spec_decode_num_accepted_tokens") > before

    def test_only_eos_follows_the_end(self, llm):
        seven = spec("choice", choices=["7"])
        assert greedy(llm, count=12, logits_processors=[seven])[1:] == [EOS] * 11

    def test_the_processor_that_leaves_no_token_is_named(self, llm):
        check_no_token_left(llm)

    def test_nothing_more_comes_to_the_host(self, llm):
        check_transfers(llm)


def test_beside_an_adapter(padded, tmp_path):
    layer = "base_model.model.model.layers.1.mlp.down_proj"
    torch.manual_seed(0)
    weights = {"lora_A": torch.randn(8, 128), "lora_B": torch.randn(128, 8)}
    save_file(
        {f"{layer}.{name}.weight": each for name, each in weights.items()},
        tmp_path / "adapter_model.safetensors",
    )
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["down_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    adapter = LoRARequest("adapter", 1, str(tmp_path))
    ways = [
        AS_ON_STOCK,
        {"logits_processors": [DIGITS]},
        {"logits_processors": [unchanged, DIGITS]},
    ]
    params = [SamplingParams(max_tokens=4, temperature=0, **way) for way in ways]
    with engine(padded, enable_lora=True, dtype="bfloat16") as llm:
        results = llm.generate(
            [PROMPT] * 6, params * 2, lora_request=[None] * 3 + [adapter] * 3
        )
    texts = [result.outputs[0].text for result in results]
    assert texts == [texts[0]] * 3 + [texts[3]] * 3 and texts[0] != texts[3]
    assert "".join(texts).isdigit()
