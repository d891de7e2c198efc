"""What a request may name, and how bad input is refused."""

import re
import sys
import threading
from pathlib import Path

import pytest
import torch
import transformers

from costly import endless_for_llguidance
from engines import PROMPT, V1, answer, engine, engine_config, generate, greedy
from processors import RECORDER, Counter, spec
from scenarios import PADDING, REFERENCE, expected
from vllm import SamplingParams
from vllm.logits_specs import LogitsSpec

if V1:
    from vllm.logits_specs.v1.frontend.requests import LogitsSpecAdmission
    from vllm.v1.serial_utils import MsgpackEncoder

pytestmark = pytest.mark.once

NO_REPEAT = "transformers:NoRepeatNGramLogitsProcessor"
LAST_PHRASE = "logits_processor_zoo.vllm:ForceLastPhraseLogitsProcessor"
DOCS = Path(__file__).parents[2] / "docs" / "logits-processors.md"


def example(marker):
    blocks = re.findall(r"(?s)```python\n(.*?)```", DOCS.read_text())
    (block,) = (block for block in blocks if marker in block)
    return block


@pytest.fixture(scope="module")
def llm(padded, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (site / "my_processors.py").write_text(example("class StopAfter"))
    (site / "unlisted.py").write_text("def make(): pass")
    info = site / "plugin-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[vllm.logits_specs]\ncount = processors:Counter\nhidden = unlisted:make\n"
    )
    allowed = [RECORDER, NO_REPEAT, "count", "processors:vandal"]
    if V1:
        allowed += [LAST_PHRASE]
    allowed += ["my_processors:StopAfter", "outlines", "lm_format_enforcer"]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        with engine(padded, allowed_logits_processors=allowed) as llm:
            yield llm


def run(llm, *processors, count=4):
    (output,) = generate(
        llm, temperature=0, max_tokens=count, logits_processors=list(processors)
    )
    assert output.finish_reason == "length", output.stop_reason
    return list(output.token_ids)


@pytest.mark.parametrize("name", ["nowhere:make", "processors:nothing", "nothing"])
def test_a_listed_name_that_does_not_load_stops_the_start(padded, name):
    with pytest.raises(ValueError, match=f"Cannot load '{name}' of allowed_"):
        config = engine_config(padded, allowed_logits_processors=[name])
        LogitsSpecAdmission(config)  # On V0, the line above has raised.


class TestListed:
    def test_the_example_in_the_docs(self, llm):
        assert len(example("class StopAfter").strip().splitlines()) <= 10
        start = llm.get_tokenizer().decode(expected()[:3])
        processor = spec("my_processors:StopAfter", text=start, times=1)
        (output,) = generate(
            llm, temperature=0, ignore_eos=False, logits_processors=[processor]
        )
        assert list(output.token_ids) == [*expected()[:3], 2]

    def test_the_docs_test_of_that_example(self, llm, padded):
        exec(example("ProcessorTester"), {"MODEL": padded})

    def test_an_entry_point(self, llm):
        assert run(llm, {"name": "count"}) == [300, 301, 302, 303]

    def test_transformers(self, llm):
        prompt = [*PROMPT, *expected()[:3]]
        theirs = REFERENCE.generate(
            torch.tensor([prompt]),
            max_new_tokens=30,
            do_sample=False,
            no_repeat_ngram_size=1,
            suppress_tokens=list(PADDING),
        )[0, len(prompt) :].tolist()
        assert theirs != expected(prompt, 30)
        live = transformers.NoRepeatNGramLogitsProcessor(1)
        forms = [
            spec(NO_REPEAT, ngram_size=1),
            live,
            transformers.LogitsProcessorList([live]),
        ]
        for form in forms:
            assert greedy(llm, prompt, 30, logits_processors=[form]) == theirs

    @pytest.mark.v1
    def test_logits_processor_zoo(self, llm):
        from logits_processor_zoo import transformers as zoo_batched
        from logits_processor_zoo import vllm as zoo

        tokenizer = llm.get_tokenizer()
        phrase = tokenizer.encode("bada kelo", add_special_tokens=False)
        ending = spec(LAST_PHRASE, phrase="bada kelo")
        for live in (
            zoo.GenLengthLogitsProcessor(tokenizer, boost_factor=1e4),
            zoo_batched.GenLengthLogitsProcessor(tokenizer, boost_factor=1e4),
        ):
            assert tokenizer.eos_token_id in run(llm, live)

        def want_to_end(output_ids, logits):
            return logits.index_fill_(0, torch.tensor(2), 100)

        last = zoo.ForceLastPhraseLogitsProcessor("bada kelo", tokenizer)
        for form in (ending, last):
            outputs = generate(
                llm, n=2, ignore_eos=False, logits_processors=[want_to_end, form]
            )
            assert [list(output.token_ids) for output in outputs] == [[*phrase, 2]] * 2

    def test_a_factory_cannot_change_the_engines_tokenizer(self, llm):
        run(llm, spec("processors:vandal"))
        assert llm.get_tokenizer().backend_tokenizer.token_to_id("<vandalized>") is None


class TestLive:
    @pytest.mark.v1
    def test_each_sequence_gets_a_copy(self, llm):
        counter = Counter()
        params = SamplingParams(n=2, max_tokens=2, logits_processors=[counter])
        results = llm.generate([PROMPT] * 2, params, use_tqdm=False)
        assert [list(o.token_ids) for r in results for o in r.outputs] == [
            [300, 301]
        ] * 4
        assert counter.next == 300 and params.logits_processors == [counter]

    @pytest.mark.v1
    def test_clone_is_preferred(self, llm):
        class Locked(Counter):
            lock = None

        locked = Locked()
        locked.lock = threading.Lock()
        (output,) = generate(llm, logits_processors=[locked])
        assert (
            "Locked" in output.stop_reason and "Give it a clone()" in output.stop_reason
        )
        Locked.clone = lambda self: Counter()
        assert run(llm, locked, count=2) == [300, 301]

    @pytest.mark.v0
    def test_requests_share_it_as_on_stock(self, llm):
        counter = Counter()
        assert run(llm, counter, count=2) + run(llm, counter, count=1) == [
            300,
            301,
            302,
        ]

    def test_assigned_after_construction(self, llm):
        params = SamplingParams(max_tokens=2)
        params.logits_processors = [Counter()]
        (result,) = answer(llm, [PROMPT], [params])
        assert list(result.outputs[0].token_ids) == [300, 301]

    def test_a_processor_cannot_change_the_history(self, llm):
        seen = []

        def scribble(prompt_ids, output_ids, logits):
            prompt_ids.clear()
            output_ids.append(0)
            return logits

        def watch(prompt_ids, output_ids, logits):
            seen.append(prompt_ids + output_ids)
            return logits

        ids = run(llm, scribble, watch, count=2)
        assert seen == [PROMPT, PROMPT + ids[:1]]


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


BAN = spec("ban_tokens", ids=[1])
REFUSALS = {
    "unknown": (
        [spec("regexp")],
        "unknown name. Known names: .*regex, json_schema, .*count",
    ),
    "unlisted path": (
        [spec("unlisted:make")],
        "not allowed.*allowed_logits_processors",
    ),
    "unlisted entry point": ([spec("hidden")], "unknown name"),
    "not a list": (BAN, "must be a list"),
    "a string": (["regex"], "missing a required argument: 'pattern'"),
    "a number": ([5], "expected a name and a dict of args"),
    "old form": ([{"qualname": "a.b"}], "not allowed here"),
    "missing argument": ([BAN, spec("regex")], r"\[1\] \(regex\).*'pattern'"),
    "extra argument": ([spec(NO_REPEAT, ngram_size=1, x=1)], "takes: ngram_size"),
    "own tokenizer": (
        [spec("processors:vandal", tokenizer="a/b")],
        "engine supplies tokenizer",
    ),
    "wrong type": ([spec("regex", pattern=5)], "must be a string"),
    "no choices": ([spec("choice", choices=[])], "one or more strings"),
    "id too high": ([spec("allow_tokens", ids=[1032])], r"\[0, 1032\), got \[1032\]"),
    "id not an integer": ([spec("ban_tokens", ids=[1.0])], "list of integers"),
    "only masked ids": ([spec("allow_tokens", ids=[1005])], "no token.*vocab_limit"),
    "all banned": ([spec("ban_tokens", ids=list(range(1000)))], "no token"),
    "size": ([spec("no_repeat_ngram", size=0)], "positive integer"),
    "window": ([spec("no_repeat_ngram", size=3, window=2)], "at least size"),
    "both kinds": ([spec("outlines", regex="a", json_schema={})], "exactly one"),
    "regex": ([spec("regex", pattern="ab(c")], "unterminated subpattern at position 2"),
    "backslash": ([spec("regex", pattern="ab\\")], "end of pattern.*at position 2"),
    "rounded": (
        [
            spec(
                "json_schema",
                schema={"enum": [2**60 + 1], "x-guidance": {"lenient": True}},
            )
        ],
        r"beyond 2\*\*53",
    ),
    "repeats": ([spec("ban_tokens", ids=[5] * 1033)], "longer than the vocabulary"),
    "outlines regex": ([spec("outlines", regex="ab(c")], "at position 2"),
    "enforcer regex": ([spec("lm_format_enforcer", regex="ab(c")], "at position 2"),
    "empty language": ([spec("regex", pattern=r"[^\s\S]")], "no text matches"),
    "grammar": (
        [spec("grammar", grammar='start: a\na: "x" b')],
        "at line 2.*b is not defined",
    ),
    "schema text": ([spec("json_schema", schema='{"type": }')], "line 1 column 10"),
    "schema": (
        [spec("json_schema", schema={"properties": {"a": {"type": "text"}}})],
        r"at \$.properties.a.type",
    ),
    "schema keyword": (
        [spec("json_schema", schema={"uniqueItems": True, "contains": {}})],
        r"at \$.uniqueItems",
    ),
    "costly schema": (
        [spec("json_schema", schema=endless_for_llguidance())],
        "too costly",
    ),
    "costly regex": ([spec("outlines", regex="[ab]*a[ab]{40}")], "too costly"),
    "17 specs": ([BAN] * 17, "17 specs; the limit is 16"),
    "4 MiB": ([spec(RECORDER, log="x" * (2 << 20))] * 2, "4 MiB"),
    "nesting": ([spec(RECORDER, log=nested(64))], "deeper than 64"),
    "an object": ([spec(RECORDER, log={1})], "plain data.*got set"),
    "a huge integer": ([spec(RECORDER, log=2**64)], "64 bits"),
    "nan": ([spec(RECORDER, log=float("nan"))], "finite"),
    "half a character": ([spec(RECORDER, log="\ud800")], "not valid Unicode"),
    "a class": ([Counter], "pass an instance"),
    "one parameter": ([lambda logits: logits], r"must take \(output_ids, logits\)"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_bad_input_is_refused_at_admission(llm, case):
    processors, message = REFUSALS[case]
    with pytest.raises(ValueError, match=message):
        generate(llm, logits_processors=processors)
    assert "unlisted" not in sys.modules
    assert run(llm) == expected(count=4)


def test_the_limits_themselves_are_served(llm):
    assert run(llm, *[BAN] * 16) == expected(count=4)
    core = llm.llm_engine
    admit = (
        core.input_processor.logits_specs.admit
        if V1
        else core.logits_specs.admit_params
    )
    for log in (nested(63), "x" * ((4 << 20) - len('{"log":""}'))):
        admitted = admit(SamplingParams(logits_processors=[spec(RECORDER, log=log)]))
        assert admitted.logits_processors == [spec(RECORDER, log=log)]


@pytest.mark.v1
def test_libraries_must_be_listed_and_constraints_need_a_tokenizer(padded):
    admit = LogitsSpecAdmission(engine_config(padded, skip_tokenizer_init=True)).admit
    with pytest.raises(ValueError, match="not allowed here"):
        admit(SamplingParams(logits_processors=[spec("outlines", regex="a")]))
    with pytest.raises(ValueError, match="skip_tokenizer_init"):
        admit(SamplingParams(logits_processors=[spec("regex", pattern="a")]))
    assert admit(SamplingParams(logits_processors=[BAN])).logits_processors == [BAN]


@pytest.mark.v1
def test_the_worker_applies_the_allow_list_too(llm):
    core = llm.llm_engine
    request = core.input_processor.process_inputs(
        "0", {"prompt_token_ids": PROMPT}, SamplingParams(), ("generate",)
    )
    request.sampling_params.logits_processors = [spec("unlisted:make")]
    core.add_request("0", request, request.sampling_params)
    (result,) = llm.wait_for_completion(use_tqdm=False)
    assert "not allowed here" in result.outputs[0].stop_reason
    assert "unlisted" not in sys.modules


@pytest.mark.v1
def test_the_dict_form_equals_the_typed_one_and_is_small(llm):
    typed = LogitsSpec("regex", {"pattern": "a"})
    assert typed == spec("regex", pattern="a") != LogitsSpec("regex")
    assert LogitsSpec("count") == {"name": "count"}

    def wire_size(processors):
        params = SamplingParams(logits_processors=processors)
        admitted = llm.llm_engine.input_processor.logits_specs.admit(params)
        return sum(map(len, MsgpackEncoder().encode(admitted)))

    assert 0 < wire_size([typed]) - wire_size(None) < 100
