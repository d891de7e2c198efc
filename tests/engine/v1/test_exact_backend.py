"""The standard fields in Python, on the backend that `auto` tries first."""

import asyncio
import json
from itertools import dropwhile, pairwise

import pytest

from checkpoints import EOS, make_tokenizer, with_eos_ids
from engines import NGRAM, PROMPT, SMALL, engine, generate, metric
from processors import spec
from vllm import SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.engine.protocol import StreamingInput
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import BeamSearchParams, StructuredOutputsParams
from vllm.v1.engine.async_llm import AsyncLLM

TOKENIZER = make_tokenizer(1000)
SECOND_EOS = TOKENIZER.convert_tokens_to_ids("ke")
LETTERS = {
    "type": "array",
    "items": {"type": "string", "pattern": "^[A-C]$"},
    "uniqueItems": True,
    "minItems": 3,
}
ODD = {"type": "integer", "minimum": 1, "maximum": 4, "not": {"multipleOf": 2}}
"""`exact` refuses it, and xgrammar ignores its `not`."""
FLAG = {"type": "object", "properties": {"K": {"type": "null"}}, "required": ["K"]}


def byte(character):
    return TOKENIZER.convert_tokens_to_ids(f"<0x{ord(character):02X}>")


def preferring(characters):
    """A `logit_bias` for the characters, the first one most."""
    return {byte(each): 100 - 20 * at for at, each in enumerate(characters)}


def answers(llm, options=None, **constraint):
    given = StructuredOutputsParams(**constraint)
    defaults = {"ignore_eos": False, "max_tokens": 60, "seed": 0}
    return generate(llm, structured_outputs=given, **defaults | (options or {}))


def text(llm, prefer="", **constraint):
    options = {"logit_bias": preferring(prefer), "temperature": 0}
    (output,) = answers(llm, options, **constraint)
    assert output.finish_reason == "stop", output
    return output.text


def tagged(schema, is_older_form=False):
    """A structural tag by which the schema holds between `Q` and `R`."""
    tag, given = {"begin": "Q", "end": "R"}, {"triggers": ["Q"]}
    if is_older_form:
        given["structures"] = [tag | {"schema": schema}]
    else:
        tag["content"] = {"type": "json_schema", "json_schema": schema}
        given = {"format": given | {"type": "triggered_tags", "tags": [tag]}}
    return json.dumps({"type": "structural_tag"} | given)


def test_response_format_needs_no_option_to_be_exact(padded):
    with engine(padded) as llm:
        outputs = answers(llm, {"n": 4}, json=LETTERS)
    assert [sorted(json.loads(each.text)) for each in outputs] == [list("ABC")] * 4


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, padded, tmp_path_factory):
        model = with_eos_ids(padded, tmp_path_factory.mktemp("m"), [EOS, SECOND_EOS])
        with engine(model, jump_forward=True, disable_log_stats=False) as llm:
            yield llm

    def test_a_model_that_prefers_line_ends_comes_to_an_end(self, llm):
        assert text(llm, '\n"}n', json=FLAG) == '{\n"K":null\n}'

    @pytest.mark.once
    def test_a_model_that_prefers_zeros_comes_to_an_end(self, llm):
        options = {"logit_bias": preferring("0."), "max_tokens": 200}
        (output,) = answers(llm, options, json={"type": "number"})
        assert output.finish_reason == "stop" and json.loads(output.text) == 0

    @pytest.mark.parametrize("is_an_eos", [True, False])
    def test_a_stop_token_comes_only_at_the_end(self, llm, is_an_eos):
        stop = SECOND_EOS if is_an_eos else byte("Z")
        options = {"logit_bias": {stop: 100}, "stop_token_ids": [stop][is_an_eos:]}
        string = {"type": "string", "minLength": 2, "maxLength": 2}
        (output,) = answers(llm, options, json=string)
        assert output.stop_reason == stop and len(json.loads(output.text)) == 2

    def test_a_stop_token_may_be_the_last_of_the_text_as_on_stock(self, llm):
        options = {"logit_bias": preferring("Z"), "stop_token_ids": [byte("Z")]}
        (output,) = answers(llm, options, regex="[QZ]RZ")
        assert list(output.token_ids) == list(map(byte, "QRZ"))
        assert output.finish_reason == "stop"

    def test_text_is_free_after_an_ignored_eos_as_on_stock(self, llm):
        options = {"ignore_eos": True, "max_tokens": 4, "logit_bias": preferring("Z")}
        (output,) = answers(llm, options, choice=["Q"])
        assert output.text.startswith("Q") and output.text.endswith("ZZ")

    def test_the_requests_whitespace_options_hold(self, llm):
        assert text(llm, "\n", json=FLAG, disable_any_whitespace=True) == '{"K":null}'
        assert text(llm, json=FLAG, whitespace_pattern="\t") == '{\t"K"\t:\tnull\t}'

    @pytest.mark.once
    @pytest.mark.parametrize(
        ("field", "source"),
        [("json", '{"const": 7}'), ("grammar", 'start: "7"')],
    )
    def test_a_bom_changes_nothing(self, llm, field, source):
        assert text(llm, **{field: f"\ufeff{source}"}) == "7"

    @pytest.mark.once
    @pytest.mark.parametrize(
        ("written", "is_valid"),
        [
            ('{"name":"f","parameters":{"K":null}}', True),
            ('{"K":7}', True),  # It is no call.
            ('{"name":"f","parameters":{}} is wrong', True),  # Nor is this.
            ('{"name":"f","parameters":{"K":7}}', False),
            ('{"name":"f","parameters":null}', False),
            ('{"arguments":{},"name":"f"}', False),
            (
                '{"name": "f", "parameters": {"K":null}}; {"name":"f","arguments":{}}',
                False,
            ),
        ],
    )
    def test_an_unusual_call_of_llama_is_validated(self, llm, written, is_valid):
        from vllm.entrypoints.openai.chat_completion import protocol
        from vllm.parser.parser_manager import ParserManager

        def write(output_ids, logits):
            logits[[*map(byte, written), EOS][len(output_ids)]] = 1000
            return logits

        function = {"name": "f", "parameters": FLAG, "strict": True}
        tools = [{"type": "function", "function": function}]
        body = protocol.ChatCompletionRequest(messages=[], tools=tools)
        parser = ParserManager.get_parser("llama3_json", None, True)(
            TOKENIZER, body.tools
        )
        given = parser.adjust_request(body).extract_structured_outputs()
        options = {"logits_processors": [write], "max_tokens": 99, "ignore_eos": False}
        (output,) = generate(llm, structured_outputs=given, **options)
        assert output.text == written
        assert output.finish_reason == ("stop" if is_valid else "error")
        assert is_valid or "did not begin with" in output.stop_reason

    def test_a_layout_that_the_model_has_shown_is_jumped(self, llm):
        keys = ["K", "LMNOPQ", "RSTUVW", "XYZ"]
        fields = dict.fromkeys(keys, {"enum": [7]})
        schema = {"type": "object", "properties": fields, "required": keys}
        before = metric(llm, "jump_forward_tokens")
        outputs = answers(llm, {"max_tokens": 200, "n": 3}, json=schema)
        assert [list(json.loads(each.text)) for each in outputs] == [keys] * 3
        # The first member shows the layout. Nothing after it need be sampled.
        comma = {byte(","), TOKENIZER.convert_tokens_to_ids(",")}
        rests = [
            list(dropwhile(lambda i: i not in comma, o.token_ids)) for o in outputs
        ]
        jumped = metric(llm, "jump_forward_tokens") - before
        assert jumped >= sum(len(rest) - 1 for rest in rests) > 60

    @pytest.mark.once
    def test_the_core_rewrites_no_constraint_again(self, llm, monkeypatch):
        """The trial has, in another process."""
        monkeypatch.delattr("vllm.grammars.dialects.to_llguidance")
        assert text(llm, regex="only once") == "only once"
        once = spec("json_schema", schema=LETTERS | {"title": "once"})
        (output,) = generate(
            llm, logits_processors=[once], max_tokens=30, ignore_eos=False
        )
        assert sorted(json.loads(output.text)) == list("ABC")

    @pytest.mark.once
    def test_a_wide_request_leaves_the_rewriting_to_the_core(self, llm, monkeypatch):
        checks = "vllm.constraints.v1.frontend.exact_checks"
        monkeypatch.setattr(f"{checks}._MOST_BYTES_SENT", 0)
        outputs = answers(llm, {"n": 2}, regex="wide")
        assert [each.text for each in outputs] == ["wide"] * 2

    def test_an_invalid_answer_of_another_backend_is_an_error(self, llm):
        outputs = answers(llm, {"n": 8, "temperature": 2}, json=ODD)
        reasons = {int(each.text) % 2: each.finish_reason for each in outputs}
        assert reasons == {0: "error", 1: "stop"}
        for each in outputs:
            assert ("$ fails not" in str(each.stop_reason)) == (each.text in "24")
        assert any("at $.not.multipleOf" in str(each.stop_reason) for each in outputs)

    @pytest.mark.once
    @pytest.mark.parametrize("ignore_eos", [False, True])
    def test_it_is_validated_whichever_token_ends_it(self, llm, ignore_eos):
        for digit, reason in (("2", "error"), ("3", "stop")):
            options = {"stop_token_ids": [byte("Z")], "ignore_eos": ignore_eos}
            options["logit_bias"] = preferring(f"Z{digit}")
            (output,) = answers(llm, options, json=ODD)
            assert output.finish_reason == reason and output.token_ids[-1] == byte("Z")

    @pytest.mark.once
    def test_a_cut_off_answer_of_another_backend_is_no_error(self, llm):
        for end in ({"max_tokens": 1}, {"stop": ["2"]}):
            (output,) = answers(llm, end | {"logit_bias": preferring("2")}, json=ODD)
            assert output.finish_reason != "error"

    @pytest.mark.once
    def test_if_no_backend_takes_it_the_error_has_the_place(self, llm):
        schema = {"type": "array", "uniqueItems": True, "contains": {"const": 1}}
        with pytest.raises(VLLMValidationError, match=r"at \$.uniqueItems.*Other"):
            answers(llm, json=schema)

    @pytest.mark.parametrize("is_older_form", [False, True])
    def test_a_tag_constrains_only_a_part_of_the_text(self, llm, is_older_form):
        tag = tagged({"enum": [1, 2], "not": {"const": 1}}, is_older_form)
        for prefer, expected in (("Q1", "Q2RQ2R"), ("1Q", "111111")):
            options = {"logit_bias": preferring(prefer), "temperature": 0}
            (output,) = answers(llm, options | {"max_tokens": 6}, structural_tag=tag)
            assert output.text == expected

    @pytest.mark.once
    def test_a_tag_that_falls_back_is_validated(self, llm):
        content = {"type": "json_schema", "json_schema": ODD}
        tag = {"type": "tag", "begin": "Q", "content": content, "end": "R"}
        tag = json.dumps({"type": "structural_tag", "format": tag})
        for digit, reason in (("2", "error"), ("3", "stop")):
            options = {"logit_bias": preferring(digit)}
            (output,) = answers(llm, options, structural_tag=tag)
            assert (output.text, output.finish_reason) == (f"Q{digit}R", reason)

    def test_beam_search(self, llm):
        given = StructuredOutputsParams(choice=["QRS", "XY"])
        params = BeamSearchParams(2, max_tokens=5, structured_outputs=given)
        (found,) = llm.beam_search([{"prompt_token_ids": PROMPT}], params)
        ends = [each.tokens[len(PROMPT) :][:-1] for each in found.sequences]
        assert ends and set(map(TOKENIZER.decode, ends)) <= {"QRS", "XY"}


@pytest.mark.gpu_runner
def test_drafts_are_accepted_and_cannot_make_a_repeat(padded):
    options = {"speculative_config": NGRAM, "disable_log_stats": False}
    with engine(padded, **options) as llm:
        (output,) = answers(llm, {"temperature": 0}, json=LETTERS)
        assert sorted(json.loads(output.text)) == list("ABC")
        (output,) = answers(llm, {"temperature": 0}, regex="Z{20}")
        assert output.text == "Z" * 20 and output.finish_reason == "stop"
        assert metric(llm, "spec_decode_num_accepted_tokens") > 5


async def replies(llm, *chunks):
    """The reply to each chunk of one stream, given as its constraint and options."""

    def params(constraint, options):
        given = StructuredOutputsParams(**constraint)
        return SamplingParams(structured_outputs=given, **{"max_tokens": 30} | options)

    async def inputs():
        for chunk in chunks:
            yield StreamingInput({"prompt_token_ids": [*PROMPT]}, params(*chunk))

    ends = [0]
    async for output in llm.generate(inputs(), params(*chunks[0]), str(chunks)):
        if output.outputs and output.outputs[0].finish_reason in ("stop", "length"):
            ends.append(len(whole := output.outputs[0].text))
    return [whole[start:end] for start, end in pairwise(ends)]


def test_each_reply_to_streaming_input_is_valid(padded):
    def odd(digit, **options):
        return {"json": ODD}, {"logit_bias": preferring(digit)} | options

    async def work():
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs(padded, **SMALL))
        try:
            first, second = (({"regex": each}, {}) for each in ("QRS", "XY"))
            assert await replies(llm, first, first) == ["QRS"] * 2
            cut_off = odd("3", max_tokens=1)
            assert await replies(llm, odd("1"), cut_off, odd("3")) == ["1", "3", ""]
            with pytest.raises(VLLMValidationError, match="fails not"):
                await replies(llm, odd("1"), odd("2"))
            with pytest.raises(VLLMValidationError, match="its first chunk"):
                await replies(llm, first, second)
        finally:
            llm.shutdown()

    asyncio.run(asyncio.wait_for(work(), 400))


def test_named_backends(padded):
    """`exact` refuses what it cannot enforce, and xgrammar is as on stock."""
    found = {}
    for name in ("exact", "xgrammar"):
        config = {"backend": name, "disable_any_whitespace": True}
        with engine(padded, structured_outputs_config=config) as llm:
            assert text(llm, "\n", json=FLAG) == '{"K":null}'
            (output,) = answers(llm, {"logprobs": 2, "max_tokens": 1}, regex="[QR]")
            found[name] = {i: each.logprob for i, each in output.logprobs[0].items()}
            tag = {"type": "const_string", "value": "Q"}
            tag = json.dumps({"type": "structural_tag", "format": tag})
            assert text(llm, structural_tag=tag) == "Q"
            both = {"structural_tag": tag, "exact_tag": tag.replace("Q", "R")}
            assert text(llm, **both) == ("Q" if name == "xgrammar" else "R")
            if name == "xgrammar":
                assert text(llm, "2", json=ODD) == "2"
                continue
            with pytest.raises(VLLMValidationError, match=r"at \$.not.multipleOf"):
                answers(llm, json=ODD)
    assert found["exact"] == pytest.approx(found["xgrammar"])
